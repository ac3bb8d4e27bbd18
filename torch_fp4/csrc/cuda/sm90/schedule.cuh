// Which block works on which tile, and on which part of k.
#pragma once

#include "cuda/common/divisor.cuh"
#include "cuda/common/groups.cuh"
#include "cuda/sm90/async.cuh"

namespace fp4::cuda::sm90 {

// What one block does for one tile. Tokens are counted in parts here, and whole in `group`.
struct Work {
  Group group;
  int first_row, first_token, strips, first_stage, end_stage;

  FP4_DEVICE int slice() const { return group.slice; }
};

// A cluster's blocks either split a tile along k, or take neighbouring rows and share their tokens.
class Schedule {
 public:
  Schedule(const Product& p, int64_t token_rows, int parts, const Plan& plan)
      : k_split(plan.k_split),
        sharers(plan.share_x ? 2 : 1),
        parts_log2(log2_of(parts)),
        stages_(ceil_div(p.k, kWgmmaStageK)),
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
  int parts_log2;  // neighbouring groups of eight tokens may be parts that add up to one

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
      body(Work{whole_slice(p, rest), int((row * sharers + row_rank) * S::kRows),
                int((panel * panel_width_.value + column) * S::kTokens), 1,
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
      const uint32_t row = row_tiles_.peel(column);
      Group group;
      int first;
      if (!token_tiles.find(column, group, first)) break;
      const int left = round_up(int(group.end) - first, 8) << parts_log2;
      body(Work{group, int(row * S::kRows), first << parts_log2,
                warp_uniform(left > 2 * S::kStripTokens ? 4
                             : left > S::kStripTokens   ? 2
                                                        : 1),
                0, int(stages_)});
    }
    if (threadIdx.x < S::kConsumers)
      token_tiles.zero_rest(blockIdx.x * S::kConsumers + threadIdx.x, gridDim.x * S::kConsumers);
  }

  // Blocks that run together share a panel of tokens and a run of rows, so both stay in L2.
  static int panel_width(int64_t token_tiles, const Plan& plan) {
    int width = std::min<int64_t>(
        (plan.kernel == Kernel::wgmma_fp8 ? 2048 : 1024) / plan.tile.tokens, token_tiles);
    while (token_tiles % width != 0) --width;
    return width;
  }

  uint32_t stages_;
  Divisor row_tiles_, panel_width_, panels_;
  uint32_t tiles_;
};

}  // namespace fp4::cuda::sm90
