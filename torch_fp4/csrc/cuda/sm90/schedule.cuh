// Which block works on which tile, and on which part of k.
#pragma once

#include "cuda/common/divisor.cuh"
#include "cuda/sm90/async.cuh"

namespace fp4::cuda::sm90 {

// What one block does for one tile.
struct Work {
  int slice, first_row, first_token, first_stage, end_stage;
};

// A cluster's blocks either split a tile along k, or take neighbouring rows and share their tokens.
class Schedule {
 public:
  Schedule(const Product& p, int64_t token_rows, const Plan& plan)
      : k_split(plan.k_split),
        sharers(plan.share_x ? 2 : 1),
        stages_(ceil_div(p.k, kWgmmaStageK)),
        row_tiles_(ceil_div(p.n, sharers * plan.tile.rows)),
        panel_width_(panel_width(ceil_div(token_rows, plan.tile.tokens), plan.tile)),
        panels_(ceil_div(token_rows, plan.tile.tokens) / panel_width_.value),
        tiles_(p.slices * panels_.value * row_tiles_.value * panel_width_.value) {}

  // Calls `body` for each of this block's tiles.
  template <class S, class Body>
  FP4_DEVICE void for_each_tile(Body body) const {
    const uint32_t k_rank = sharers == 1 ? rank_in_cluster() : 0,
                   row_rank = rank_in_cluster() - k_rank;
    uint32_t tile = cluster_index();
    do {
      uint32_t rest = tile;
      const uint32_t column = panel_width_.peel(rest), row = row_tiles_.peel(rest),
                     panel = panels_.peel(rest);
      body(Work{int(rest), int((row * sharers + row_rank) * S::kRows),
                int((panel * panel_width_.value + column) * S::kTokens),
                int(k_split.quotient(stages_ * k_rank)),
                int(k_split.quotient(stages_ * (k_rank + 1)))});
    } while (S::kTeams == 1 && (tile += cluster_count()) < tiles_);
  }

  Divisor k_split;
  int sharers;

 private:
  // Blocks that run together share a panel of tokens and a run of rows, so both stay in L2.
  static int panel_width(int64_t token_tiles, Tile tile) {
    int width = std::min<int64_t>(1024 / tile.tokens, token_tiles);
    while (token_tiles % width != 0) --width;
    return width;
  }

  uint32_t stages_;
  Divisor row_tiles_, panel_width_, panels_;
  uint32_t tiles_;
};

}  // namespace fp4::cuda::sm90
