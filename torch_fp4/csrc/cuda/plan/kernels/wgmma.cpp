// Plans of the kernels that share Hopper's wgmma pipeline, sm90/pipeline.cuh.
#include "cuda/plan/estimate.h"

namespace fp4::cuda {
namespace {

bool has_x_pass(Kernel kernel) { return kernel == Kernel::wgmma || uses_fp8_cores(kernel); }

int64_t longest_chain(const Product& p, Kernel kernel, Tile tile) {
  if (kernel == Kernel::wgmma_lossy && !carries_fp8_chains(tile, p.grouped))
    return kLongestFp8Chain;
  return kernel == Kernel::wgmma_fp8 ? kLargest : kLongestChain;
}

// What fills the card when tokens are few.
int invariant_split(const Product& p, const Card& card) {
  int split = 4;
  while (split > 1 && (split * ceil_div(p.n, 192) > multiprocessors_for_clusters(split, card) ||
                       split * 1024 > p.k))
    split /= 2;
  return split;
}

void offer_dense(const Search& search, Kernel kernel, Tile tile) {
  const Product& p = search.p;
  const int64_t tokens = wgmma_token_rows(p, kernel), sm_count = search.card.sm_count;
  if (!search.suits(tile, tokens, 16, 96) || tile.tokens % (8 * wgmma_parts(p, kernel)) != 0)
    return;
  const int64_t columns = p.slices * ceil_div(tokens, tile.tokens);
  const int64_t tiles = columns * ceil_div(p.n, tile.rows);
  const int teams = wgmma_teams(tile);
  if (tiles >= kLargest || (p.batch_invariant && teams > 1)) return;

  const auto offer = [&](int split, int64_t blocks, bool share_x) {
    if (p.k <= longest_chain(p, kernel, tile) * split * teams)
      search.offer({kernel, tile, split, blocks, has_x_pass(kernel), share_x});
  };
  if (p.batch_invariant) {
    if (const int split = invariant_split(p, search.card); split > 1)
      return offer(split, tiles * split, false);
  }
  // Teams add up in the pipeline's buffers, which then cannot be filled for a next tile.
  offer(1, teams > 1 ? tiles : std::min(tiles, sm_count), false);
  if (teams == 1 && tile.tokens >= 96 && sm_count > 1) {
    const int64_t pairs = columns * ceil_div(p.n, 2 * tile.rows);
    offer(1, 2 * std::min(pairs, sm_count / 2), true);
  }
  if (p.batch_invariant) return;
  for (int split = 2; split <= wgmma_max_split(tile) && split * kWgmmaStageK <= p.k; ++split) {
    if (tiles * split <= multiprocessors_for_clusters(split, search.card))
      offer(split, tiles * split, false);
  }
}

void offer_grouped(const Search& search, Kernel kernel, Tile tile) {
  const Product& p = search.p;
  // With parts, a tile starts at a multiple of eight tokens, which may cost a group one more.
  const int64_t tiles =
      ceil_div(p.n, tile.rows) * most_token_tiles(p, tile.tokens / wgmma_parts(p, kernel));
  if (p.k > longest_chain(p, kernel, tile) || 2 * tiles >= kLargest) return;
  const int64_t blocks = std::min<int64_t>(tiles, search.card.sm_count);
  search.offer({kernel, tile, 1, blocks, has_x_pass(kernel)});
}

void offer_tiles(const Search& search, Kernel kernel, std::span<const Tile> grouped_tiles = {}) {
  if (search.p.grouped) {
    for (Tile tile : grouped_tiles) offer_grouped(search, kernel, tile);
  } else {
    for (Tile tile : descriptor_of(kernel).tiles) offer_dense(search, kernel, tile);
  }
}

void offer_wgmma(const Search& search) {
  const Product& p = search.p;
  if (p.batch_invariant ? wgmma_keeps_invariance(p, search.card) : tma_reads_w(p))
    offer_tiles(search, Kernel::wgmma, kWgmmaGroupedTiles);
}

void offer_direct(const Search& search) {
  const Product& p = search.p;
  if (tma_reads_w(p) && is_direct(source_of(p)) && tma_reads_x(p))
    offer_tiles(search, Kernel::wgmma_direct, kWgmmaDirectGroupedTiles);
}

void offer_fp8(const Search& search) {
  const Product& p = search.p;
  const bool has_narrow_x = p.quantize_x || bits_per_element(p.x.dtype) <= 8;
  if (tma_reads_w(p) && p.format == Format::mxfp4 && has_narrow_x)
    offer_tiles(search, Kernel::wgmma_fp8);
}

void offer_lossy(const Search& search) {
  const Product& p = search.p;
  if (p.allows_fp8 && tma_reads_w(p))
    offer_tiles(search, Kernel::wgmma_lossy, kWgmmaLossyGroupedTiles);
}

void offer_w8(const Search& search) {
  const Product& p = search.p;
  if (tma_reads_w(p) && is_direct(source_of(p)) && tma_reads_x(p))
    offer_tiles(search, Kernel::wgmma_w8);
}

double first_pass_us(const Product& p, const Plan& plan, const Card& card, const Costs& c) {
  if (uses_fp8_cores(plan.kernel)) {
    const bool widens_first = plan.kernel == Kernel::wgmma_lossy && has_fp4_x(p);
    const double scale_bytes = double(p.slices) * p.n * p.k / block_size(p.format);
    return (widens_first ? x_pass_us(p, 0, c) : 0) + c.fp8_pass_start_us +
           c.fp8_pass_rate_us * x_millions(p) / x_parts(p) +
           c.fp8_pass_read_factor * memory_us(scale_bytes, card);
  }
  // Launched early, a short pass crowds onto the multiprocessors that a like product left idle,
  // and onto those of its first blocks to finish.
  constexpr int kFirstToFinish = 8;
  const int64_t free = std::max<int64_t>(card.sm_count - plan.blocks, 0) + kFirstToFinish;
  const double crowded = c.x_pass_crowded_rate_us * x_millions(p) / free;
  return x_pass_us(p, std::min(crowded, c.x_pass_crowded_most_us), c);
}

double unpack_us(const Product& p, const Plan& plan, const Costs& c) {
  if (plan.kernel == Kernel::wgmma) return c.wgmma_unpack_us;
  if (plan.kernel == Kernel::wgmma_w8) return c.wgmma_w8_unpack_us;
  if (uses_fp8_cores(plan.kernel))
    return c.wgmma_fp8_unpack_us + (p.format == Format::nvfp4 ? c.wgmma_nvfp4_table_us : 0);
  const int warpgroups = wgmma_teams(plan.tile) * plan.tile.rows / 64;
  return warpgroups > 2 ? c.wgmma_direct_unpack_us : c.wgmma_direct_short_unpack_us;
}

double wgmma_us(const Product& p, const Plan& plan, const Card& card, const Costs& c) {
  constexpr double kPowerLimitedFlopsPerSm = 7e8;  // about 100 microseconds' worth
  const int64_t token_rows = wgmma_token_rows(p, plan.kernel);
  const double columns = expected_token_tiles(p, token_rows, plan.tile, c);
  const int rows = plan.tile.rows;
  double tokens = plan.tile.tokens;
  if (p.grouped)  // a group's last tile shrinks, to a quarter at the least
    tokens = std::clamp((token_rows + active_slices(p) * tokens / 8) / columns, tokens / 4, tokens);
  const int teams = wgmma_teams(plan.tile), sharers = plan.share_x ? 2 : 1;
  const double tiles = columns * ceil_div(p.n, sharers * rows) * sharers;
  const double exact_waves = tiles * plan.k_split / card.sm_count;
  // Under the power limit, what idle multiprocessors save speeds up the others.
  const bool is_long =
      2.0 * slices_of_x(p) * p.m * p.n * p.k > kPowerLimitedFlopsPerSm * card.sm_count;
  const double waves =
      is_long ? (std::ceil(exact_waves) + exact_waves) / 2 : std::ceil(exact_waves);
  const double stages = waves * round_up(ceil_div(p.k, kWgmmaStageK * plan.k_split), teams);

  const int token_bytes = uses_fp8_cores(plan.kernel) ? 1 : 2;
  const double tensor = (plan.kernel == Kernel::wgmma_fp8 ? c.wgmma_promotion_factor : 1) *
                        c.wgmma_tensor_factor * tensor_us(64, tokens, kWgmmaStageK, card) *
                        token_bytes / 2;
  const double unpack = unpack_us(p, plan, c) + c.wgmma_contention_factor * tensor;
  const double multiply = stages * rows / 64 * slowest(unpack, tensor);
  const double stage_kb =
      1e-3 * kWgmmaStageK * (rows * bits_per_element(p.w.dtype) / 8 + tokens * token_bytes);
  const double loop =
      slowest(multiply, stages * stage_kb * c.wgmma_copy_kb_us, weight_read_us(p, card, c));

  const double thousands = 1e-3 * rows * tokens, own_share = 1.0 / plan.k_split;
  const double start = plan.x_pass ? 0 : c.wgmma_start_us;  // a first pass hides it
  const double block_sum = teams > 1 ? c.wgmma_block_sum_us * thousands * teams : 0;
  const double ends =
      start + waves * (c.wgmma_wave_us + c.wgmma_store_us * thousands * own_share + block_sum);
  const double cluster_sum =
      plan.k_split > 1
          ? c.wgmma_cluster_start_us + c.wgmma_cluster_sum_us * thousands * (1 - own_share)
          : 0;
  const bool is_shrunk = p.grouped && tokens < 0.7 * plan.tile.tokens && rows == 128;
  const double multicast = !plan.share_x     ? 1
                           : exact_waves > 2 ? c.wgmma_long_multicast_factor
                                             : c.wgmma_short_multicast_factor;
  return (plan.x_pass ? first_pass_us(p, plan, card, c) : 0) +
         (is_shrunk ? c.wgmma_shrunk_factor : 1) * multicast * (loop + ends + cluster_sum);
}

}  // namespace

const Descriptor kWgmma = {.name = "wgmma",
                           .needs_hopper = true,
                           .has_batch_invariance = true,
                           .tiles = kWgmmaTiles,
                           .offer_plans = offer_wgmma,
                           .estimate_us = wgmma_us};

const Descriptor kWgmmaDirect = {.name = "wgmma_direct",
                                 .needs_hopper = true,
                                 .tiles = kWgmmaDirectTiles,
                                 .offer_plans = offer_direct,
                                 .estimate_us = wgmma_us};

const Descriptor kWgmmaFp8 = {.name = "wgmma_fp8",
                              .needs_hopper = true,
                              .tiles = kWgmmaFp8Tiles,
                              .offer_plans = offer_fp8,
                              .estimate_us = wgmma_us};

const Descriptor kWgmmaLossy = {.name = "wgmma_lossy",
                                .needs_hopper = true,
                                .tiles = kWgmmaLossyTiles,
                                .offer_plans = offer_lossy,
                                .estimate_us = wgmma_us};

const Descriptor kWgmmaW8 = {.name = "wgmma_w8",
                             .needs_hopper = true,
                             .takes_fp4_weights = false,
                             .takes_fp8_weights = true,
                             .tiles = kWgmmaW8Tiles,
                             .offer_plans = offer_w8,
                             .estimate_us = wgmma_us};

}  // namespace fp4::cuda
