// How a layer of experts runs. Host code that needs no GPU.
#pragma once

#include <optional>

#include "core/experts.h"
#include "cuda/plan/plan.h"

namespace fp4::cuda {

constexpr int kMostExperts = 2048;  // the sort counts them in shared memory

constexpr int kExpertsQuadK = 128;  // what four lanes of the gemv kernel cover

constexpr int kStreamRows = 16, kStreamTokens = 16, kStreamStepK = 256, kStreamWarps = 16;
// bfloat16, in whole steps, and padded against bank conflicts.
constexpr int64_t stream_token_bytes(int64_t k) { return 2 * round_up(k, kStreamStepK) + 64; }

constexpr Tile kExpertsWgmmaTile = {192, 160};
// The numbers of tokens that a tile can be multiplied with. Each costs the kernel eight registers.
inline constexpr int kExpertsWidths[] = {48, 96, 128, kExpertsWgmmaTile.tokens};

enum class ExpertsKernel : uint8_t { gemv, stream, wgmma, lossy };

struct ExpertsPlan {
  ExpertsKernel kernel;
  int tile_tokens;   // the most of an expert's tokens that meet its weights together
  int chunk_tokens;  // the most that go through the layer at a time
  int gate_up_k_split = 1, down_k_split = 1;  // among the warps of the stream kernel
};

// Nothing, if the layer is to be composed of grouped products.
std::optional<ExpertsPlan> plan_experts(const ExpertLayer& layer, const Card& card);

}  // namespace fp4::cuda
