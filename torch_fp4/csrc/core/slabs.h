// The route through torch's matmul expands a slab of weight rows at a time, and multiplies it by a
// chunk of tokens at a time. Their sizes bound its scratch memory, on any GPU.
#pragma once

#include <algorithm>

#include "core/problem.h"

namespace fp4 {

// On an H100, slabs that are small enough to stay in L2 lose as much in launches as they save.
constexpr int64_t kSlabBytes = 64 << 20, kSumBytes = 64 << 20;
// A size that has to be cut is cut into whole tiles of the vendor's library.
constexpr int64_t kLibraryTile = 256;
// With a longer k, one such tile of rows would exceed a slab.
constexpr int64_t kLongestSlabRow = kSlabBytes / (2 * kLibraryTile);

struct Slabs {
  int rows, tokens;

  constexpr int64_t count_chunks(const Product& p) const {
    return p.slices * ceil_div(p.n, rows) * ceil_div(p.m, tokens);
  }
};

// The rows are a multiple of `row_step`. Each result has a float32 sum for each part of x.
constexpr Slabs size_slabs(const Product& p, int row_step, int x_parts) {
  // The fewest equal shares of at most about `most`.
  const auto cut = [](int64_t size, int64_t most, int step) -> int {
    if (size <= most) return round_up(size, step);
    const int64_t shares = ceil_div(size, std::max<int64_t>(most / kLibraryTile, 1) * kLibraryTile);
    return round_up(ceil_div(size, shares), kLibraryTile);
  };
  const int rows = cut(p.n, std::min<int64_t>(kSlabBytes / (2 * p.k), 1 << 16), row_step);
  return {rows, cut(p.m, kSumBytes / (sizeof(float) * x_parts * rows), 1)};
}

}  // namespace fp4
