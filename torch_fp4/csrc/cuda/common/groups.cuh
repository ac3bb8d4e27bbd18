// Finds a block's work in a grouped GEMM. The group offsets are in device memory, where the host
// cannot see them, so each warp scans them for itself, 32 at a time.
#pragma once

#include "cuda/common/ptx.cuh"
#include "cuda/plan/tiles.h"

namespace fp4::cuda {

// The range of tokens that one slice of the weight, such as one expert, is multiplied with.
struct Group {
  int64_t slice, begin, end;
};

FP4_DEVICE Group whole_slice(const Product& p, int64_t slice) { return {slice, 0, p.m}; }

// Finds the group of one token. It bypasses L1, so an early use leaves nothing stale behind.
class SliceFinder {
 public:
  // Starts the first load.
  FP4_DEVICE explicit SliceFinder(const Product& p, bool wanted = true)
      : p_(p), first_offset_(wanted ? offset(0) : 0) {}

  // Clamping cannot change which offset is the first to lie beyond a token. If none does, the
  // result is negative.
  FP4_DEVICE int slice_of(int token) const {
    for (int first = 0, own = first_offset_; first < p_.slices; own = offset(first += kWarpSize)) {
      if (const uint32_t beyond = __ballot_sync(kAllLanes, own > token))
        return first + __ffs(beyond) - 1;
    }
    return -1;
  }

 private:
  FP4_DEVICE int offset(int first) const {
    return first + lane() < p_.slices ? load_from_l2(p_.offsets + first + lane()) : 0;
  }

  const Product& p_;
  int first_offset_;
};

// Cuts each group into tiles of 2^tokens_log2 tokens, and numbers them all in order. A group's
// first tile starts at a multiple of `alignment`, a power of two.
class TokenTiles {
 public:
  FP4_DEVICE TokenTiles(const Product& p, int tokens_log2, int alignment = 1)
      : p_(p), tokens_log2_(tokens_log2), alignment_(alignment) {}

  // Returns false past the last tile. The whole warp must call it, and `index` must not decrease
  // from one call to the next.
  FP4_DEVICE bool find(uint32_t index, Group& group, int& first_token) {
    for (; first_slice_ < p_.slices; first_slice_ += kWarpSize) {
      const int slice = first_slice_ + lane(),
                offset = slice < p_.slices ? load<int>(p_.offsets + slice) : 0;
      const int end = scan_lanes(min(max(offset, rows_before_), int(p_.m)),
                                 [](int a, int b) { return max(a, b); });
      const int previous = __shfl_up_sync(kAllLanes, end, 1);
      const int begin = lane() == 0 ? rows_before_ : previous, start = begin & -alignment_;
      const int own = begin < end ? ((end - start - 1) >> tokens_log2_) + 1 : 0;
      const int through = tiles_before_ + scan_lanes(own, [](int a, int b) { return a + b; });

      if (const uint32_t beyond = __ballot_sync(kAllLanes, index < through)) {
        const int owner = __ffs(beyond) - 1;
        const auto of_owner = [&](int value) { return __shfl_sync(kAllLanes, value, owner); };
        group = {first_slice_ + owner, of_owner(begin), of_owner(end)};
        first_token = of_owner(start + ((index - (through - own)) << tokens_log2_));
        return true;
      }
      rows_before_ = __shfl_sync(kAllLanes, end, kWarpSize - 1);
      tiles_before_ = __shfl_sync(kAllLanes, through, kWarpSize - 1);
    }
    return false;
  }

  // Scans to the last tile, and returns the number of tiles.
  FP4_DEVICE int count() {
    Group group;
    int first_token;
    find(UINT32_MAX, group, first_token);
    return tiles_before_;
  }

  // Scans to the last tile, and does one thread's share of zeroing the rows that are in no group.
  FP4_DEVICE void zero_rest(int64_t thread, int64_t threads) {
    count();
    const int64_t row_length = result_columns(p_) * (bits_per_element(p_.out.dtype) / 16);
#pragma unroll 1
    for (int64_t i = rows_before_ * row_length + thread; i < p_.m * row_length; i += threads)
      static_cast<uint16_t*>(p_.out.data)[i] = 0;
  }

 private:
  const Product& p_;
  int tokens_log2_, alignment_;
  int first_slice_ = 0, rows_before_ = 0, tiles_before_ = 0;
};

// Where a thread is, in a grid with a block for each tile.
struct GridPlace {
  int64_t token_tile, token_tiles, row_tile, row_tiles, thread, threads;
};

// Such a grid is sized for the worst routing. Spare blocks zero the rows past the last group, and
// return false.
template <int kTokens, class Index>
FP4_DEVICE bool find_group(const Product& p, const GridPlace& at, Group& group,
                           Index& first_token) {
  wait_for_previous_kernel();
  TokenTiles tiles(p, log2_of(kTokens));
  if (int first; tiles.find(at.token_tile, group, first)) return first_token = first, true;
  const int64_t used = tiles.count(), block = (at.token_tile - used) * at.row_tiles + at.row_tile;
  tiles.zero_rest(block * at.threads + at.thread,
                  (at.token_tiles - used) * at.row_tiles * at.threads);
  return false;
}

}  // namespace fp4::cuda
