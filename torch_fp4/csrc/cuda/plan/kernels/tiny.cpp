// Plans of sm80/gemm_tiny.cu.
#include "cuda/plan/estimate.h"

namespace fp4::cuda {
namespace {

void offer_plans(const Search& search) {
  const Product& p = search.p;
  if (!tiny_takes(source_of(p)) || p.grouped || !has_whole_pieces(p) || p.n >= kLargest) return;
  const int64_t k_split = round_up(ceil_div(p.k, kMmaWarpK), kTinyStretchStep);
  for (Tile tile : kTinyTiles) {
    if (k_split == 0 || k_split * tile.rows > 16 * kTinyMaxWarps) continue;
    const int64_t columns = ceil_div(p.m, tile.tokens);
    if (std::max(columns, p.slices) > kMaxGridSide || !search.suits(tile, p.m, 8, 16)) continue;
    search.offer({Kernel::tiny, tile, int(k_split), p.slices * columns * ceil_div(p.n, tile.rows)});
  }
}

double tiny_us(const Product& p, const Plan& plan, const Card& card, const Costs& c) {
  const int row_warps = plan.tile.rows / 16;
  const double warps = ceil_div(plan.blocks, card.sm_count) * plan.k_split * row_warps;
  const double x_loads = plan.tile.tokens / 2 / row_warps;
  const double load_us = p.quantize_x ? c.tiny_round_x_us : c.tiny_load_x_us;
  return c.tiny_start_us + warps * (c.tiny_warp_us + load_us * x_loads) +
         c.tiny_read_factor * weight_read_us(p, card, c);
}

}  // namespace

const Descriptor kTiny = {
    .name = "tiny", .tiles = kTinyTiles, .offer_plans = offer_plans, .estimate_us = tiny_us};

}  // namespace fp4::cuda
