// Plans of sm80/gemm_mma_async.cu.
#include "cuda/plan/estimate.h"

namespace fp4::cuda {
namespace {

// By shared memory, and by the registers that ptxas gives a tile of that size.
int resident_blocks(const Product& p, Tile tile, const Card& card) {
  const int bytes = async_slots(tile, p.w.dtype) * async_stage_bytes(tile, p.w.dtype) + 1024;
  const int by_registers = tile.rows * tile.tokens > 4096 ? 2 : tile.rows > 64 ? 3 : 5;
  return std::min(card.architecture.shared_kb * 1024 / bytes, by_registers);
}

void offer_plans(const Search& search) {
  const Product& p = search.p;
  const int parts = x_parts(p);
  if (!is_plain(p) || p.x.row_stride >= kLargest || (p.grouped && parts > 1)) return;
  if (!has_scales_in_words(p)) return;
  // On Hopper the wgmma kernels are faster at all that they serve.
  const bool wgmma_serves =
      tma_reads_w(p) && (!has_fp8_weights(p) || (parts == 1 && tma_reads_x(p)));
  if (search.card.has_wgmma() && wgmma_serves && !search.thorough) return;
  const int64_t stages = ceil_div(p.k, kMmaWarpK);
  for (Tile tile : kAsyncTiles) {
    const int64_t row_tiles = ceil_div(p.n, tile.rows);
    if (!async_takes(tile, p.w.dtype) || !search.suits(tile, p.m, 8, 64)) continue;
    const int64_t tiles = slices_of_x(p) * parts * row_tiles * most_token_tiles(p, tile.tokens);
    const int64_t slots = search.card.sm_count * resident_blocks(p, tile, search.card);
    for (int split : {1, 2, 3, 4, 6, 8, 12, 16}) {
      const int terms = split * parts;
      if (split > 1 && (p.grouped || split > stages || tiles * (split - 1) >= 2 * slots)) break;
      if (terms > 1 && async_chunk_tokens(p, terms) == 0) break;
      if (std::max(row_tiles, slices_of_x(p) * terms) > kMaxGridSide) break;
      if (p.k <= int64_t(kLongestChain) * split)
        search.offer({Kernel::mma_async, tile, split, tiles * split, !is_direct(source_of(p))});
    }
  }
}

double mma_async_us(const Product& p, const Plan& plan, const Card& card, const Costs& c) {
  const Tile tile = plan.tile;
  const int terms = x_parts(p) * plan.k_split;
  const double blocks = expected_token_tiles(p, p.m, tile, c) * ceil_div(p.n, tile.rows) * terms;
  const double per_sm = std::ceil(blocks / card.sm_count);
  const double waves = std::ceil(per_sm / resident_blocks(p, tile, card));
  const double stages = ceil_div(p.k, kMmaWarpK * plan.k_split);

  const double tensor = c.async_tensor_factor * mma_us(tile.rows, tile.tokens, kMmaWarpK, card);
  const double issue = c.async_unpack_us * tile.rows / 64 + c.async_load_x_us * tile.tokens / 8;
  const double stage = slowest(tensor, issue + c.async_contention_factor * tensor);
  // A block that has a multiprocessor to itself leaves its stalls unfilled.
  const double stall = c.async_stall_us + c.async_stall_factor * stage;
  const double busy = stages * (per_sm * stage + waves * stall);
  const double latency = waves * stages * c.async_latency_us / (async_slots(tile, p.w.dtype) - 1);
  const double loop = slowest(busy, latency, c.async_read_factor * weight_read_us(p, card, c));

  const double ends = (p.grouped ? c.async_grouped_start_us : c.async_start_us) +
                      waves * c.async_wave_us +
                      per_sm * c.async_store_us * 1e-3 * tile.rows * tile.tokens;
  const double finish =
      terms > 1 ? c.finish_start_us + c.finish_rate_us * 1e-6 * terms * p.slices * p.m * p.n : 0;
  return (plan.x_pass ? x_pass_us(p, 0, c) : 0) + loop + ends + finish;
}

}  // namespace

const Descriptor kMmaAsync = {.name = "mma_async",
                              .takes_fp8_weights = true,
                              .tiles = kAsyncTiles,
                              .offer_plans = offer_plans,
                              .estimate_us = mma_async_us};

}  // namespace fp4::cuda
