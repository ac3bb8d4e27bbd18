// Which kernel serves a product, and with which tiles. Host code that needs no GPU.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cuda/plan/card.h"
#include "cuda/plan/tiles.h"

namespace fp4::cuda {

struct Costs;

struct Plan {
  Kernel kernel;
  Tile tile;
  int k_split;  // among blocks in mma_async and the wgmma kernels, and among warps in the others
  int64_t blocks;
  bool x_pass = false;   // x is converted by a pass of its own, not inside the product's launch
  bool share_x = false;  // pairs of blocks multicast each token to both
  bool w_pass = false;   // a pass first copies the operands into aligned rows
};

// Whether the kernel or its own first pass normalises x. Any other needs a pass for that alone.
constexpr bool applies_norm(const Product& p, const Plan& plan) {
  if (p.x.dtype != Dtype::bfloat16 || plan.w_pass) return false;
  if (plan.kernel == Kernel::wgmma_lossy) return p.norm.dtype == Dtype::bfloat16;
  return plan.kernel == Kernel::wgmma ||
         (plan.kernel == Kernel::gemv && plan.tile.rows >= 2 * kGemvNormWarps &&
          p.norm.dtype == Dtype::bfloat16);
}

// Whether `w_pass` also copies x, to fill its last piece with zeros. For wgmma_direct, TMA does so.
constexpr bool w_pass_copies_x(const Product& p, const Plan& plan) {
  return p.k % 32 != 0 && plan.kernel != Kernel::wgmma_direct;
}

// plan.cpp

// True if a piece of the weight is one aligned load, and its scales one more.
bool has_whole_pieces(const Product& p);

// The product after the plan's `w_pass`, but for the addresses of the copies.
Product after_w_pass(const Product& p, const Plan& plan);

// The plans that can serve the product, less those whose tile does not suit the number of tokens.
std::vector<Plan> shortlisted_plans(const Product& p, const Card& card);

double estimate_us(const Product& p, const Plan& plan, const Card& card, const Costs& costs);

// The plan with the lowest estimate: among all that have the forced words (core/plan_words.h), or
// in the shortlist if none of those can serve. Every product of FP4 weights has one. torch's matmul
// cannot run on a side stream.
std::optional<Plan> choose_plan(const Product& p, const Card& card, bool on_torchs_stream = true);

// plan_text.cpp

// For example "wgmma rows=128 tokens=64 k_split=2 blocks=64 x_pass=1 share_x=0 w_pass=0".
std::string describe(const Plan& plan);

// Each kernel and tile that a card can run, as the first words of a description.
std::vector<std::string> list_kernels(const Card& card, bool for_fp8_weights);

}  // namespace fp4::cuda
