// Plans of sm80/gemm_mma.cu.
#include "cuda/plan/estimate.h"

namespace fp4::cuda {
namespace {

void offer_splits(const Search& search, Tile tile, Source source, bool x_pass) {
  constexpr int kInvariantSplit = 4;
  const Product& p = search.p;
  const int64_t blocks =
      slices_of_x(p) * ceil_div(p.n, tile.rows) * most_token_tiles(p, tile.tokens);
  const int fewest = p.batch_invariant ? kInvariantSplit : tile.rows / 16;
  for (int warps = fewest; warps <= mma_max_warps(tile, source); warps *= 2) {
    search.offer({Kernel::mma, tile, warps, blocks, x_pass});
    if (p.batch_invariant || warps * kMmaWarpK >= p.k) break;
  }
}

void offer_plans(const Search& search) {
  const Product& p = search.p;
  if (p.batch_invariant && wgmma_keeps_invariance(p, search.card)) return;
  const bool takes_pass = !is_direct(source_of(p)) && x_parts(p) == 1 && p.k > 0;
  for (Tile tile : kMmaTiles) {
    if (!search.suits(tile, p.m, 8, 16)) continue;
    offer_splits(search, tile, source_of(p), false);
    if (takes_pass) offer_splits(search, tile, Source::bfloat16, true);
  }
}

double general_mma_us(const Product& p, const Plan& plan, const Card& card, const Costs& c) {
  constexpr int kSchedulers = 4;  // each with a tensor core
  const int row_tiles = plan.tile.rows / 16, token_tiles = plan.tile.tokens / 8;
  const double convert = !p.quantize_x || plan.x_pass ? c.mma_load_x_us
                         : quantizes_slowly(p)        ? c.mma_nvfp4_x_us
                                                      : c.mma_mxfp4_x_us;
  const double tensor =
      c.mma_tensor_factor * kSchedulers * mma_us(plan.tile.rows, plan.tile.tokens, kMmaWarpK, card);
  const double step = x_parts(p) * (c.mma_unpack_us * row_tiles + convert * token_tiles + tensor);
  const int64_t steps = ceil_div(p.k, kMmaWarpK * plan.k_split);
  const double blocks = expected_token_tiles(p, p.m, plan.tile, c) * ceil_div(p.n, plan.tile.rows);
  const int64_t warps = std::ceil(blocks / card.sm_count) * plan.k_split;
  const int resident = row_tiles * token_tiles == 1 ? 32 : row_tiles < 4 ? 16 : 8;

  // The schedulers share the warps, and cannot hide the stalls of the last one.
  const double stalls = warps <= kSchedulers ? c.mma_lone_stall_factor : c.mma_stall_factor;
  const double issue =
      ceil_div(warps, kSchedulers) * (steps * step + c.mma_warp_us) + steps * step * stalls;
  const double latency = c.mma_step_latency_us * steps * ceil_div(warps, resident);
  const double read = weight_read_us(p, card, c);
  const double ends = (p.grouped ? c.mma_grouped_start_us : c.mma_start_us) +
                      c.mma_reduce_us * plan.k_split +
                      std::min(c.mma_ramp_read_factor * read, c.mma_ramp_most_us);
  return (plan.x_pass ? x_pass_us(p, 0, c) : 0) + ends + slowest(issue, latency, read);
}

}  // namespace

const Descriptor kMma = {.name = "mma",
                         .has_batch_invariance = true,
                         .tiles = kMmaTiles,
                         .offer_plans = offer_plans,
                         .estimate_us = general_mma_us};

}  // namespace fp4::cuda
