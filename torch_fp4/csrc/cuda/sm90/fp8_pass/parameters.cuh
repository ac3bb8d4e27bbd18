// What the parts of fp8_pass.cu share.
#pragma once

#include "cuda/common/activations.cuh"
#include "cuda/common/divisor.cuh"
#include "cuda/sm90/fp8_pass.cuh"
#include "cuda/sm90/fp8_tables.cuh"

namespace fp4::cuda::sm90::fp8_pass {

constexpr Format kMxfp4 = Format::mxfp4;
constexpr int kMostThreads = 512, kMxfp4Threads = 128;

struct Parameters {
  uint32_t weight_blocks, all_tokens, lanes_per_row_log2, padded_k;
  Divisor rows, tokens, repeats;  // the first two in each slice
  RowMap map;
  uint8_t *x, *tops;
  float *x_factors, *w_factors;
  uintptr_t scales_begin, scales_end;
  Product p;
};

// The largest of every `step`-th scale of a row, from `first` on.
FP4_DEVICE uint32_t largest_scale(const uint8_t* row, ScaleLayout layout, int count, int first,
                                  int step) {
  uint32_t largest = 0;
#pragma unroll 8
  for (int column = first; column < count; column += step)
    largest = max(largest, load<uint8_t>(row + scale_column_offset(layout, column)));
  return largest;
}

FP4_DEVICE uint32_t largest_in_token(uint32_t value) {
  __shared__ uint32_t of_warp[kMostThreads / kWarpSize];
  value = __reduce_max_sync(kAllLanes, value);
  if (blockDim.x == kWarpSize) return value;
  if (lane() == 0) of_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return __reduce_max_sync(kAllLanes, lane() < blockDim.x / kWarpSize ? of_warp[lane()] : 0);
}

// Where a token comes from and goes to.
struct TokenPlace {
  uint32_t slice, token;
  int to;  // negative if nowhere

  FP4_DEVICE explicit TokenPlace(const Parameters& in)
      : slice((blockIdx.x - in.weight_blocks) * blockDim.y + threadIdx.y) {
    to = slice >= in.all_tokens ? -1 : in.map.rows ? load_from_l2(in.map.rows + slice) : int(slice);
    token = in.tokens.peel(slice);
    if (in.map.rows) token = in.map.repeats ? in.repeats.quotient(token) : to;
  }
};

}  // namespace fp4::cuda::sm90::fp8_pass
