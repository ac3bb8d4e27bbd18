// Finds the rows of x that a tile of tokens holds. In a grouped GEMM that depends on offsets in
// device memory. Each group is tiled separately, so an empty group has no tile, and the tiles of
// all groups are numbered consecutively.
#pragma once

#include <algorithm>

#include "hip/common/wave.h"

namespace fp4::hip {

struct Tokens {
  uint32_t slice;  // `Product::slices` for the rows past the last group
  int count;       // zero in the tiles that the groups leave over
  int64_t first;

  // A tile that is not full repeats its last token.
  FP4_DEVICE int64_t at(int index) const { return first + std::min(index, count - 1); }
};

FP4_DEVICE Tokens tokens_between(uint32_t slice, int64_t first, int64_t end, int tile_size) {
  return {slice, int(std::clamp<int64_t>(end - first, 0, tile_size)), first};
}

// The whole wave must call it, with the same `tile`. It scans 64 groups at a time, one for each
// lane.
FP4_DEVICE Tokens find_in_groups(const Product& p, uint32_t tile, int tile_size) {
  const auto larger = [](uint32_t a, uint32_t b) { return std::max(a, b); };
  const auto sum = [](uint32_t a, uint32_t b) { return a + b; };
  const int32_t limit = std::min<int64_t>(p.m, INT32_MAX);
  int32_t rows_before = 0;
  for (int64_t first_group = 0; first_group < p.slices; first_group += kWaveSize) {
    // Spare lanes repeat the last offset, which gives them empty groups.
    const int32_t offset = p.offsets[std::min(first_group + lane(), p.slices - 1)];
    const uint32_t end = scan_lanes(std::clamp(offset, rows_before, limit), larger);
    const uint32_t begin = from_lower_lane(end, 1, rows_before);
    const uint32_t tiles = (end - begin + tile_size - 1) / tile_size;
    const uint32_t end_tile = scan_lanes(tiles, sum);
    if (const uint64_t reached = lanes_where(tile < end_tile)) {
      const int owner = __builtin_ctzll(reached);
      const uint32_t first = from_lane(begin + (tile - (end_tile - tiles)) * tile_size, owner);
      return tokens_between(first_group + owner, first, from_lane(end, owner), tile_size);
    }
    tile -= from_lane(end_tile, kWaveSize - 1);
    rows_before = from_lane(end, kWaveSize - 1);
  }
  return tokens_between(p.slices, rows_before + int64_t(tile) * tile_size, p.m, tile_size);
}

// Only the bf16 unit serves groups, so the other's kernels are spared the search.
template <Unit kUnit>
FP4_DEVICE Tokens find_tokens(const Product& p, uint32_t x_slice, uint32_t tile, int tile_size) {
  if (kUnit == Unit::bf16 && p.grouped) return find_in_groups(p, tile, tile_size);
  return tokens_between(x_slice, int64_t(tile) * tile_size, p.m, tile_size);
}

}  // namespace fp4::hip
