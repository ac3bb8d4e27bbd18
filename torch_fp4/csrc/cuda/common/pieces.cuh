// Loads a piece (32 consecutive elements) of a row, for any element type. If k is not a multiple of
// 32, a row ends with half a piece, and the missing half reads as zeros.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "core/problem.h"
#include "cuda/common/decode.cuh"

namespace fp4::cuda {

// Where one row of a packed operand starts.
struct PackedRow {
  const uint8_t* codes;
  const uint8_t* scales;

  PackedRow() = default;
  FP4_DEVICE PackedRow(const uint8_t* codes, const uint8_t* scales)
      : codes(codes), scales(scales) {}
  FP4_DEVICE PackedRow(const Operand& operand, int64_t slice, int64_t row)
      : codes(operand.row(slice, row)), scales(operand.scales.row(slice, row)) {}

  FP4_DEVICE PackedRow plus(int64_t code_bytes, int64_t scale_bytes) const {
    return {codes + code_bytes, scales + scale_bytes};
  }
};

// Where a piece lies within any row of a packed operand.
template <Format kFormat>
struct PieceOffsets {
  int64_t codes, scales;
  int halves;

  FP4_DEVICE PieceOffsets(const Operand& operand, int64_t first_k, int64_t k)
      : codes(code_column_offset(operand.layout, first_k >> 1)),
        scales(scale_column_offset(operand.scales.layout, uint64_t(first_k) / block_size(kFormat))),
        halves(first_k >= k                                       ? 0
               : kFormat == Format::nvfp4 && first_k + kPiece > k ? 1
                                                                  : 2) {}
};

// Needs only the alignment that the binding guarantees.
template <Format kFormat>
FP4_DEVICE PackedPiece load_halves(const PackedRow& piece, int halves) {
  uint2 low = {}, high = {};
  uint32_t first_scale = 0, second_scale = 0;
  if (halves > 0) {
    low = load<uint2>(piece.codes);
    first_scale = load<uint8_t>(piece.scales);
  }
  if (halves > 1) {
    high = load<uint2>(piece.codes + 8);
    // A piece's two scales are neighbours in both of NVFP4's layouts.
    if (kFormat == Format::nvfp4) second_scale = load<uint8_t>(piece.scales + 1);
  }
  return {{low.x, low.y, high.x, high.y}, first_scale | second_scale << 8};
}

template <Format kFormat>
FP4_DEVICE PackedPiece load_packed_piece(const PackedRow& row, const PieceOffsets<kFormat>& at) {
  return load_halves<kFormat>(row.plus(at.codes, at.scales), at.halves);
}

// One of the result's two values has the largest magnitude, or is NaN if any is.
template <int kCount>
FP4_DEVICE Pair largest_pair(const Pair* pairs) {
  if constexpr (kCount == 1) {
    return pairs[0];
  } else {
    return larger_magnitudes(largest_pair<kCount / 2>(pairs),
                             largest_pair<kCount / 2>(pairs + kCount / 2));
  }
}

// A piece of float elements, or a part of one, as they lie in memory.
template <Dtype kDtype, int kElements = kPiece>
struct FloatPiece {
  static constexpr int kWords = kElements * bits_per_element(kDtype) / 32;
  uint32_t words[kWords];

  FloatPiece() = default;
  FP4_DEVICE FloatPiece(const uint8_t* row, int64_t first_k, int64_t k) {
    const uint8_t* start = row + first_k * (bits_per_element(kDtype) / 8);
    const bool present[2] = {first_k < k, first_k + kElements / 2 < k};
#pragma unroll
    for (int i = 0; i < kWords / 4; ++i)
      set_chunk(i, present[8 * i / kWords] ? load<uint4>(start + 16 * i) : uint4{});
  }

  FP4_DEVICE uint4 chunk(int i) const {
    return {words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
  }
  FP4_DEVICE void set_chunk(int i, uint4 v) {
    words[4 * i] = v.x, words[4 * i + 1] = v.y, words[4 * i + 2] = v.z, words[4 * i + 3] = v.w;
  }

  FP4_DEVICE float operator[](int i) const {
    if constexpr (kDtype == Dtype::float32) {
      return __uint_as_float(words[i]);
    } else if constexpr (kDtype == Dtype::bfloat16) {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000 : words[i / 2] << 16);
    } else if constexpr (kDtype == Dtype::float16) {
      return __half2float(__ushort_as_half(words[i / 2] >> i % 2 * 16));
    } else {
      const __half2 two = __nv_cvt_fp8x2_to_halfraw2(words[i / 4] >> i / 2 % 2 * 16, __NV_E4M3);
      return i % 2 ? __high2float(two) : __low2float(two);
    }
  }

  // The largest `magnitude_bits` among kCount elements from `first` on.
  template <int kCount = kPiece>
  FP4_DEVICE uint32_t largest_bits(int first = 0) const {
    if constexpr (kDtype == Dtype::bfloat16) {
      const Pair largest = largest_pair<kCount / 2>(words + first / 2);
      return larger_magnitudes(largest, largest << 16) & 0x7FFF0000;
    } else {
      uint32_t largest = 0;
#pragma unroll
      for (int i = 0; i < kCount; ++i) largest = max(largest, magnitude_bits((*this)[first + i]));
      return largest;
    }
  }
};

// Lanes' pieces lie 64 bytes apart, so reading each from its start would cause four-way bank
// conflicts. `load_chunk` loads the 16 bytes at an offset in the lane's piece.
template <class LoadChunk>
FP4_DEVICE FloatPiece<Dtype::bfloat16> load_staggered(LoadChunk load_chunk) {
  const int turn = threadIdx.x / 2 % 4;
  FloatPiece<Dtype::bfloat16> x;
#pragma unroll
  for (int i = 0; i < 4; ++i) x.set_chunk(i, load_chunk(16 * (i ^ turn)));
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
#pragma unroll
    for (int i = 0; i < x.kWords; ++i) {
      if (i & 4 * bit) continue;
      const uint32_t low = x.words[i], high = x.words[i + 4 * bit];
      x.words[i] = turn & bit ? high : low, x.words[i + 4 * bit] = turn & bit ? low : high;
    }
  }
  return x;
}

// Calls `body` with the piece, typed by the run-time dtype of the operand.
template <class Body>
FP4_DEVICE void with_float_piece(Dtype dtype, const uint8_t* row, int64_t first_k, int64_t k,
                                 Body body) {
  if (dtype == Dtype::bfloat16) {
    body(FloatPiece<Dtype::bfloat16>(row, first_k, k));
  } else if (dtype == Dtype::float16) {
    body(FloatPiece<Dtype::float16>(row, first_k, k));
  } else {
    body(FloatPiece<Dtype::float32>(row, first_k, k));
  }
}

}  // namespace fp4::cuda
