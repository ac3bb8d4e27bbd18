// Plans of sm80/gemv.cu.
#include "cuda/plan/estimate.h"

namespace fp4::cuda {
namespace {

Plan plan_for(const Product& p, int64_t sm_count) {
  const int k_split = ceil_div(p.k, kGemvWarpK), parts = x_parts(p);
  const int64_t tokens = slices_of_x(p) * p.m;
  // Of two blocks to a multiprocessor, one can make room for the next kernel early.
  // A block has a thread for each of its rows, and room for their sums.
  const int64_t pairs = gemv_row_pairs(p);
  const int warps = parts > 1 ? 8 : 12 % k_split == 0 && 16 % k_split != 0 ? 12 : 16;
  const int per_sm = warps * parts == 8 ? 4 : 2;
  const int groups = std::clamp<int64_t>(warps / k_split, 1, pairs);
  const int64_t most_pairs = std::min(4096 / k_split, 16 * k_split * groups);
  const int64_t wave = std::max<int64_t>(per_sm * sm_count / tokens, 1);
  const int64_t blocks = round_up(ceil_div(pairs, most_pairs), wave);
  return {Kernel::gemv, {2 * groups, 1}, k_split, std::min(blocks, pairs / groups) * tokens};
}

void offer_plans(const Search& search) {
  const Product& p = search.p;
  if (!is_plain(p) || (p.m > 1 && !p.grouped)) return;
  const int k_split = ceil_div(p.k, kGemvWarpK), parts = x_parts(p);
  if (parts > 2 || k_split * parts > kGemvMaxWarps || slices_of_x(p) * p.m > kMaxGridSide) return;
  const auto& scales = p.w.scales;
  if (scales.layout == ScaleLayout::blocked && reinterpret_cast<uintptr_t>(scales.data) % 8) return;
  search.offer(plan_for(p, search.card.sm_count));
}

double gemv_us(const Product& p, const Plan& plan, const Card& card, const Costs& c) {
  const double tokens = double(slices_of_x(p)) * p.m;
  const double steps = tokens * gemv_row_pairs(p) * plan.k_split / (4 * card.sm_count);
  return c.gemv_start_us + (quantizes_slowly(p) ? c.gemv_nvfp4_x_us : 0) +
         slowest(row_read_us(p, tokens, card, c), c.gemv_step_us * steps * x_parts(p));
}

}  // namespace

const Descriptor kGemv = {.name = "gemv", .offer_plans = offer_plans, .estimate_us = gemv_us};

}  // namespace fp4::cuda
