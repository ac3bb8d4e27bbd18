// The host never sees the routing, so it plans for tokens that choose their experts at random. The
// kernels balance whatever routing they then find. The thresholds were measured on an H100.
#include "cuda/plan/experts_plan.h"

#include <cmath>

namespace fp4::cuda {
namespace {

constexpr int64_t kMostScratchBytes = 500'000'000;
// Every block of the sort reads all of a chunk's assignments.
constexpr int64_t kMostChunkAssignments = 65536;
constexpr int64_t kMostFp8Rows = 1 << 24;  // of all experts; each takes scratch memory

// The kernels load whole pieces, and count in 32 bits within an expert.
bool is_readable(const Product& p) {
  const Operand& w = p.w;
  const int64_t expert_bytes = p.n * std::max(w.row_stride, w.scales.row_stride);
  const int64_t terms =
      std::max(p.slices * w.global_scale.slice_stride + p.n * w.global_scale.row_stride,
               p.slices * p.bias.slice_stride + p.n * p.bias.column_stride);
  const bool rows_are_apart =
      w.row_stride >= p.k / 2 && w.scales.row_stride >= p.k / block_size(p.format);
  return has_whole_pieces(p) && rows_are_apart && p.k <= kLongestChain &&
         std::max(expert_bytes, terms) < INT32_MAX;
}

int parts_of_x(const ExpertLayer& layer) {
  return layer.x.dtype == Dtype::float16 && layer.down.format == Format::mxfp4 ? 2 : 1;
}

// Equal chunks. Zero if not even one token fits.
int chunk_tokens(const ExpertLayer& layer, bool uses_fp8) {
  constexpr int64_t kTableBytes = 32;  // an upper bound, for each assignment
  int64_t room = kMostScratchBytes,
          row_bytes = 2 * (layer.hidden_size() + layer.intermediate_size()) + kTableBytes;
  if (uses_fp8) {
    room -= std::max(fp8_pass_bytes(layer.gate_up, 0), fp8_pass_bytes(layer.down, 0));
    row_bytes += round_up(std::max(layer.gate_up.k, layer.down.k), kWgmmaStageK) + sizeof(float);
  }
  const int64_t most = std::min(room / row_bytes, kMostChunkAssignments) / layer.top_k;
  return most ? ceil_div(layer.tokens, ceil_div(layer.tokens, most)) : 0;
}

// Rounding takes a pass over every assignment's row before each projection. That pays only if an
// expert has enough tokens, and each element of a row meets enough weights.
bool suits_fp8(const ExpertLayer& layer, const Card& card) {
  const int64_t shorter = std::min(layer.gate_up.k, layer.down.k);
  if (!layer.allows_fp8 || layer.batch_invariant || !card.has_wgmma() ||
      layer.x.dtype != Dtype::bfloat16 || shorter > kLongestFp8Chain ||
      layer.experts() * std::max(layer.gate_up.n, layer.down.n) > kMostFp8Rows)
    return false;
  const double mean_tokens = double(chunk_tokens(layer, true)) * layer.top_k / layer.experts();
  return shorter >= 512 && mean_tokens >= (shorter >= 2048 ? 32 : 64);
}

double chosen_experts(const ExpertLayer& layer, int64_t tokens) {
  const double missed = std::max(1 - double(layer.top_k) / layer.experts(), 0.0);
  return layer.experts() * (1 - std::pow(missed, tokens));
}

// It reads an expert again for each token that shares it. In return it reads a little faster, and
// saves the time of two launches.
bool suits_gemv(const ExpertLayer& layer) {
  constexpr double kSavedBytes = 30e6, kSavedShare = 0.05;
  const int64_t quads = std::max(ceil_div(layer.gate_up.k, kExpertsQuadK),
                                 layer.top_k * ceil_div(layer.down.k, kExpertsQuadK));
  if (layer.top_k > 32 || 4 * quads * parts_of_x(layer) > 1024) return false;
  const double reads = layer.tokens * layer.top_k;
  const double expert_bytes = (layer.gate_up.n + layer.down.k) * layer.hidden_size() / 2;
  const double wasted = (reads - chosen_experts(layer, layer.tokens) - kSavedShare * reads);
  return 2 * (reads - layer.top_k) <= layer.experts() && wasted * expert_bytes <= kSavedBytes;
}

// Zero if not even one token fits in shared memory.
int stream_tile_tokens(const ExpertLayer& layer, const Card& card) {
  // Loads in flight need the rest of Hopper's for L1. Some other cards have 99 KB in all.
  const int64_t room = (card.capability == 90 ? 132 : 66) * 1024;
  const int64_t k = std::max(layer.hidden_size(), layer.intermediate_size());
  const int64_t columns = std::min<int64_t>(room / stream_token_bytes(k), kStreamTokens);
  return std::min(columns / parts_of_x(layer), layer.tokens);
}

// Memory is faster when a team reads more of a row at once, but a team meets after each tile, so
// its warps should have three steps each, or exactly two. Where tiles are few, splitting keeps all
// warps at work.
int stream_k_split(const Product& p, double experts, const Card& card) {
  const int steps = ceil_div(p.k, kStreamStepK);
  const double tiles = std::min(experts / card.sm_count, 1.0) * (p.n / kStreamRows);
  const auto should_double = [&](int split) {
    const bool has_idle_warps = tiles * split < kStreamWarps;
    return has_idle_warps ? 2 * split <= steps
                          : split < 4 && (6 * split <= steps || 4 * split == steps);
  };
  int split = 1;
  while (split < kStreamWarps && should_double(split)) split *= 2;
  return split;
}

}  // namespace

std::optional<ExpertsPlan> plan_experts(const ExpertLayer& layer, const Card& card) {
  const bool uses_fp8 = suits_fp8(layer, card);
  const int chunk = chunk_tokens(layer, uses_fp8);
  if (chunk == 0 || layer.experts() > kMostExperts || layer.x.dtype == Dtype::float32 ||
      layer.x.row_stride > INT32_MAX || !is_readable(layer.gate_up) || !is_readable(layer.down))
    return std::nullopt;

  if (uses_fp8) return ExpertsPlan{ExpertsKernel::lossy, kExpertsWgmmaTile.tokens, chunk};

  // Only the wgmma kernel sums along k in an order that does not depend on the batch.
  const bool has_wgmma = card.has_wgmma() && parts_of_x(layer) == 1;
  if (!layer.batch_invariant) {
    if (suits_gemv(layer)) return ExpertsPlan{ExpertsKernel::gemv, 1, chunk};
    // The stream kernel unpacks an expert again for each tile of its tokens.
    const int tile = stream_tile_tokens(layer, card);
    const double mean_tokens = double(chunk) * layer.top_k / layer.experts();
    if (mean_tokens <= (has_wgmma ? std::min(tile, 14) : 2 * tile)) {
      const double experts = chosen_experts(layer, chunk);
      return ExpertsPlan{ExpertsKernel::stream, tile, chunk,
                         stream_k_split(layer.gate_up, experts, card),
                         stream_k_split(layer.down, experts, card)};
    }
  }
  if (!has_wgmma) return std::nullopt;
  return ExpertsPlan{ExpertsKernel::wgmma, kExpertsWgmmaTile.tokens, chunk};
}

}  // namespace fp4::cuda
