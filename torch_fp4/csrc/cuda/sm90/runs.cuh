// The skinny kernel's schedule. Tiles of 16 weight rows are numbered in one sequence, which covers
// the rows once for each tile of tokens. Each block takes an equal, contiguous range of that
// sequence, and divides it into runs.
#pragma once

#include "cuda/common/divisor.cuh"
#include "cuda/common/groups.cuh"
#include "cuda/plan/plan.h"

namespace fp4::cuda::sm90 {

// A run is consecutive tiles of rows that are multiplied with the same tokens, over one span of k.
struct Run {
  Group group;
  int first_token, first_row, tiles, tokens, first_k;
  // The producer loads the tokens first, and then the tiles.
  int first_load, token_loads;
};

class Runs {
 public:
  Runs(const Product& p, const Plan& plan)
      : span(plan.k_split * kSkinnyWarpK),
        longest_(span < p.k ? kSkinnyCarriedTiles : INT32_MAX),
        row_tiles_(ceil_div(p.n, kSkinnyTile.rows)),
        blocks_(plan.blocks) {}

  // Calls `body` for each of this block's runs, in whole warps.
  template <bool kGrouped, class Body>
  FP4_DEVICE void for_each(const Product& p, Body body) const {
    constexpr int kTokensLog2 = log2_of(kSkinnyTile.tokens);
    uint32_t share = (kGrouped ? TokenTiles(p, kTokensLog2).count() : p.slices) * row_tiles_.value;
    const uint32_t longer_blocks = blocks_.peel(share);
    uint32_t next = blockIdx.x * share + min(blockIdx.x, longer_blocks);
    const uint32_t end = next + share + (blockIdx.x < longer_blocks);
    int loads = 0;
#pragma unroll 1
    while (next < end) {
      uint32_t column = next;
      const uint32_t tile = row_tiles_.peel(column);
      Run run = {whole_slice(p, column), 0, int(tile * kSkinnyTile.rows),
                 int(min(min(end - next, row_tiles_.value - tile), longest_))};
      if constexpr (kGrouped) TokenTiles(p, kTokensLog2).find(column, run.group, run.first_token);
      run.tokens = min(int(run.group.end) - run.first_token, kSkinnyTile.tokens);
      run.token_loads = ceil_div(run.tokens, kSkinnySlotTokens);
#pragma unroll 1
      for (run.first_k = 0; run.first_k < int(p.k); run.first_k += span) {
        run.first_load = loads;
        body(run);
        loads += run.token_loads + run.tiles;
      }
      next += run.tiles;
    }
  }

  int span;

 private:
  uint32_t longest_;
  Divisor row_tiles_, blocks_;
};

}  // namespace fp4::cuda::sm90
