// Plans of sm90/gemm_skinny.cu.
#include "cuda/plan/estimate.h"

namespace fp4::cuda {
namespace {

void offer_plans(const Search& search) {
  const Product& p = search.p;
  if (!tma_reads_w(p) || !is_direct(source_of(p))) return;
  if (p.w.scales.layout != ScaleLayout::row || (!p.grouped && p.m > kSkinnyTile.tokens)) return;
  const int64_t tiles =
      slices_of_x(p) * most_token_tiles(p, kSkinnyTile.tokens) * ceil_div(p.n, kSkinnyTile.rows);
  const int64_t warps = ceil_div(p.k, kSkinnyWarpK), spans = ceil_div(warps, kSkinnyWarps);
  if (tiles * spans >= kLargest / kSkinnyWarps) return;
  search.offer({Kernel::skinny, kSkinnyTile, int(ceil_div(warps, spans)),
                std::min<int64_t>(tiles, search.card.sm_count)});
}

double skinny_us(const Product& p, const Plan& plan, const Card& card, const Costs& c) {
  const double columns = expected_token_tiles(p, p.m, plan.tile, c);
  const bool is_wide = slices_of_x(p) * p.m > 8.5 * columns;
  const double tiles = std::ceil(columns * ceil_div(p.n, plan.tile.rows) / card.sm_count);
  const int64_t spans = ceil_div(p.k, plan.k_split * kSkinnyWarpK);
  const double carried = spans > 1 ? std::ceil(tiles / kSkinnyCarriedTiles) : 1;
  const double runs = spans * (carried + (columns - 1) / card.sm_count);
  const double per_warp = is_wide ? c.skinny_wide_load_x_per_warp_us : c.skinny_load_x_per_warp_us;
  const double load_x = c.skinny_load_x_us + per_warp * plan.k_split;
  const int teams = skinny_teams(plan.k_split);
  const double step = is_wide ? c.skinny_wide_step_us : c.skinny_step_us;
  const double tile =
      std::max(step * ceil_div(teams * plan.k_split, 4) / teams, c.skinny_least_tile_us);
  return (p.grouped ? c.skinny_grouped_start_us : c.skinny_start_us) + load_x +
         slowest(row_read_us(p, columns, card, c), spans * tiles * tile + (runs - 1) * load_x);
}

}  // namespace

const Descriptor kSkinny = {
    .name = "skinny", .needs_hopper = true, .offer_plans = offer_plans, .estimate_us = skinny_us};

}  // namespace fp4::cuda
