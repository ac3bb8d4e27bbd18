// The tile scheduler of the wgmma kernels: which block works on which tile, and on which range of
// k.
#pragma once

#include "cuda/common/divisor.cuh"
#include "cuda/common/groups.cuh"
#include "cuda/sm90/async.cuh"

namespace fp4::cuda::sm90 {

// What one block does for one tile. Each bfloat16 part of x counts as a token here, except in
// `group`.
struct Work {
  Group group;
  int first_own_row, first_row;  // the last tile is shifted back, and overlaps the previous one
  int first_token, strips, first_stage, end_stage;

  FP4_DEVICE int slice() const { return group.slice; }
};

// A cluster's blocks either split a tile along k, or take neighbouring rows and multicast their
// tokens. Tiles stay within their operands, because TMA zero-fills an out-of-bounds row several
// times more slowly than it copies one.
class Schedule {
 public:
  Schedule(const Product& p, int64_t token_rows, int parts, const Plan& plan)
      : k_split(plan.k_split),
        sharers(plan.share_x ? 2 : 1),
        parts_log2(log2_of(parts)),
        tile_tokens(share_of_tokens(token_rows, parts, plan)),
        stages_(ceil_div(p.k, kWgmmaStageK)),
        last_first_row_(round_up(std::max<int64_t>(p.n - plan.tile.rows, 0), 8)),
        row_tiles_(ceil_div(p.n, sharers * plan.tile.rows)),
        panel_width_(panel_width(ceil_div(token_rows, plan.tile.tokens), plan)),
        panels_(ceil_div(token_rows, plan.tile.tokens) / panel_width_.value),
        tiles_(p.slices * panels_.value * row_tiles_.value * panel_width_.value) {}

  // Calls `body` for each of this block's tiles, in whole warps.
  template <class S, class Body>
  FP4_DEVICE void for_each_tile(const Product& p, Body body) const {
    if constexpr (S::kGrouped) {
      for_each_grouped_tile<S>(p, body);
    } else {
      for_each_dense_tile<S>(p, body);
    }
  }

  Divisor k_split;
  int sharers;
  int parts_log2;   // neighbouring groups of eight tokens may be parts that add up to one
  int tile_tokens;  // in use, in a dense product

 private:
  template <class S, class Body>
  FP4_DEVICE void for_each_dense_tile(const Product& p, Body body) const {
    const uint32_t k_rank = sharers == 1 ? rank_in_cluster() : 0,
                   row_rank = rank_in_cluster() - k_rank;
    uint32_t tile = cluster_index();
    do {
      uint32_t rest = tile;
      const uint32_t column = panel_width_.peel(rest), row = row_tiles_.peel(rest),
                     panel = panels_.peel(rest);
      const int own_row = (row * sharers + row_rank) * S::kRows;
      const int first_token = (panel * panel_width_.value + column) * tile_tokens;
      const int end = min((first_token + tile_tokens) >> parts_log2, int(p.m));
      body(Work{{rest, 0, end},
                own_row,
                min(own_row, last_first_row_),
                first_token,
                1,
                int(k_split.quotient(stages_ * k_rank)),
                int(k_split.quotient(stages_ * (k_rank + 1)))});
    } while (S::kTeams == 1 && (tile += cluster_count()) < tiles_);
  }

  template <class S, class Body>
  FP4_DEVICE void for_each_grouped_tile(const Product& p, Body body) const {
    wait_for_previous_kernel();
    TokenTiles token_tiles(p, log2_of(S::kTokens) - parts_log2, parts_log2 ? 8 : 1);
    for (uint32_t tile = blockIdx.x;; tile += gridDim.x) {
      uint32_t column = tile;
      const int own_row = row_tiles_.peel(column) * S::kRows;
      Group group;
      int first;
      if (!token_tiles.find(column, group, first)) break;
      const int left = round_up(int(group.end) - first, 8) << parts_log2;
      body(Work{group, own_row, min(own_row, last_first_row_), first << parts_log2,
                warp_uniform(left > 2 * S::kStripTokens ? 4
                             : left > S::kStripTokens   ? 2
                                                        : 1),
                0, int(stages_)});
    }
    if (threadIdx.x < S::kConsumers)
      token_tiles.zero_rest(blockIdx.x * S::kConsumers + threadIdx.x, gridDim.x * S::kConsumers);
  }

  // The number of tokens in each tile. A tile's unused rows hold stale bytes, whose sums are
  // dropped.
  static int share_of_tokens(int64_t token_rows, int parts, const Plan& plan) {
    const int step = std::max(plan.share_x ? 16 : 1, parts > 1 ? 8 * parts : 1);
    return round_up(ceil_div(token_rows, ceil_div(token_rows, plan.tile.tokens)), step);
  }

  // Blocks that run at the same time share a panel of token tiles and a range of weight rows, so
  // both stay in L2.
  static int panel_width(int64_t token_tiles, const Plan& plan) {
    int width = std::min<int64_t>((uses_fp8_cores(plan.kernel) ? 2048 : 1024) / plan.tile.tokens,
                                  token_tiles);
    while (token_tiles % width != 0) --width;
    return width;
  }

  uint32_t stages_;
  int last_first_row_;
  Divisor row_tiles_, panel_width_, panels_;
  uint32_t tiles_;
};

}  // namespace fp4::cuda::sm90
