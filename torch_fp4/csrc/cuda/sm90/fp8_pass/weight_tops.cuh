// Finds each weight row's top, which is its largest block scale, and the factor that goes with it.
#pragma once

#include "cuda/sm90/fp8_pass/parameters.cuh"

namespace fp4::cuda::sm90::fp8_pass {

// `largest_scale` for consecutive scales, by aligned chunks of 16 bytes that reach beyond the row.
FP4_DEVICE uint32_t largest_in_chunks(const uint8_t* row, int count, int first, int step) {
  constexpr int kInFlight = 4;
  uint32_t largest = 0;  // in the upper byte of either half
  const int skew = reinterpret_cast<uintptr_t>(row) % 16;
#pragma unroll 1
  for (int start = 16 * first - skew; start < count; start += 16 * kInFlight * step) {
    uint4 chunks[kInFlight];
#pragma unroll
    for (int i = 0, at = start; i < kInFlight; ++i, at += 16 * step)
      chunks[i] = load_or_zeros(at < count, row + at);
#pragma unroll
    for (int i = 0; i < 4 * kInFlight; ++i) {
      const int at = start + i / 4 * 16 * step + i % 4 * 4;
      uint32_t word = (&chunks[i / 4].x)[i % 4] & __funnelshift_lc(~0u, 0, 8 * max(count - at, 0));
      if (i < 4) word &= __funnelshift_lc(0, ~0u, 8 * max(-at, 0));
      largest = __vmaxu2(largest, __vmaxu2(word, word << 8));
    }
  }
  return max(largest >> 24, largest >> 8 & 0xFF);
}

FP4_DEVICE void find_tops(const Parameters& in) {
  const Product& p = in.p;
  const uint32_t lanes = 1 << in.lanes_per_row_log2, member = threadIdx.x & lanes - 1;
  const uint32_t all_rows = p.slices * in.rows.value,
                 index = (blockIdx.x * blockDim.y + threadIdx.y) *
                             (blockDim.x >> in.lanes_per_row_log2) +
                         (threadIdx.x >> in.lanes_per_row_log2);
  uint32_t slice = min(index, all_rows - 1);
  const uint32_t row = p.stored_row(min(in.rows.peel(slice), uint32_t(p.n) - 1));
  const uint8_t* scales = p.w.scales.row(slice, row);
  const int count = uint32_t(p.k) / block_size(p.format);
  const uintptr_t address = reinterpret_cast<uintptr_t>(scales);
  const bool has_room =
      address / 16 * 16 >= in.scales_begin && round_up(address + count, 16) <= in.scales_end;
  uint32_t top = p.w.scales.layout == ScaleLayout::row && has_room
                     ? largest_in_chunks(scales, count, member, lanes)
                     : largest_scale(scales, p.w.scales.layout, count, member, lanes);
  for (int other = 1; other < lanes; other *= 2)
    top = max(top, __shfl_xor_sync(kAllLanes, top, other));
  if (member != 0 || index >= all_rows) return;
  in.tops[index] = top;
  in.w_factors[slice * in.rows.value + row] =
      p.w.global_scale.at(slice, row) *
      (p.format == kMxfp4 ? RowTables<kMxfp4>::factor(top) : RowTables<Format::nvfp4>::factor(top));
}

}  // namespace fp4::cuda::sm90::fp8_pass
