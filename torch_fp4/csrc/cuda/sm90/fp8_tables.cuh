// Unpacks FP4 codes to FP8 by table lookup, with one table for each block scale.
//
// FP8 has too little range for the scales as they are stored. So each is taken relative to its
// row's top, which is the row's largest scale byte, and a float32 factor for the row makes up for
// that. MXFP4's values are then exact in E5M2. NVFP4's have up to six significant bits, and are
// rounded to E4M3.
#pragma once

#include <cuda_fp8.h>

#include "cuda/common/decode.cuh"

namespace fp4::cuda::sm90 {

// The eight magnitudes of one block as FP8 bytes, for prmt to look up.
struct BlockTable {
  uint32_t low, high;

  // The first and the last four codes of a word.
  FP4_DEVICE void unpack(uint32_t word, uint32_t& first, uint32_t& last) const {
    const uint32_t magnitudes = word & 0x77777777, even = word << 4;
    first = select_bits(0x80808080, permute_bytes(even, word, 0x5140),
                        permute_bytes(low, high, magnitudes));
    last = select_bits(0x80808080, permute_bytes(even, word, 0x7362),
                       permute_bytes(low, high, magnitudes >> 16));
  }
};

// Makes the tables for the blocks of two rows, given their tops as two bytes. A NaN scale is the
// top, and its `factor` is NaN.
template <Format kFormat>
class RowTables;

template <>
class RowTables<Format::mxfp4> {
 public:
  // The top becomes 2^13, so 6 stays finite; 0.5 is normal down to 2^-13.
  static constexpr int kTopLog2 = 13;
  // A block whose scale lies more binades than this below the top becomes zeros.
  static constexpr int kLargestDrop = 26;

  static FP4_DEVICE float factor(uint32_t top) { return decode_e8m0(top) / (1 << kTopLog2); }

  RowTables() = default;
  FP4_DEVICE explicit RowTables(uint32_t tops) : tops_(tops) {}

  // How many binades a piece's scale lies below the top.
  FP4_DEVICE uint32_t relative(int row, uint32_t scale) const {
    return (row ? tops_ >> 8 : tops_ & 0xFF) - scale;
  }

  static FP4_DEVICE BlockTable table(uint32_t drop, int /*block*/ = 0) {
    constexpr uint32_t kLowBinade = 0x04040400, kHighBinade = 0x04040404;
    return {drop > kLargestDrop ? 0 : 0x3E3C3800 + kTopLog2 * kLowBinade - drop * kLowBinade,
            drop > kLargestDrop ? 0 : 0x46444240 + kTopLog2 * kHighBinade - drop * kHighBinade};
  }

 private:
  uint32_t tops_;
};

template <>
class RowTables<Format::nvfp4> {
  static constexpr Dtype kHalf = Dtype::float16;

 public:
  static FP4_DEVICE float factor(uint32_t top) {
    return __int_as_float(127 - boost_log2(top) << 23) + 0 * decode_e4m3(top);
  }

  RowTables() = default;
  FP4_DEVICE explicit RowTables(uint32_t tops)
      : boosts_(permute_bytes(power_of_two_pair<kHalf>(boost_log2(tops & 0xFF)),
                              power_of_two_pair<kHalf>(boost_log2(tops >> 8)), 0x5410)) {}

  // A piece's two scales in float16, boosted as the top is.
  FP4_DEVICE Pair relative(int row, uint32_t scales) const {
    return multiply_pairs<kHalf>(as_pair(__half2(__nv_cvt_fp8x2_to_halfraw2(scales, __NV_E4M3))),
                                 broadcast_half(boosts_, row));
  }

  // Every product is exact in float16, so the conversion is the only rounding.
  static FP4_DEVICE BlockTable table(Pair scales, int block) {
    const auto times = [&](Pair codes) {
      return multiply_pairs<kHalf>(codes, broadcast_half(scales, block));
    };
    return {round_four(times(0x38000000), times(0x3E003C00)),   // 0 to 1.5
            round_four(times(0x42004000), times(0x46004400))};  // 2 to 6
  }

 private:
  // It takes the top into [32, 64), where six times a scale stays below 448. Being a power of two,
  // it leaves the values of the codes 0.5, 1, 2 and 4 exact.
  static FP4_DEVICE int boost_log2(uint32_t top) {
    return 5 + 127 - (__float_as_int(decode_e4m3(min(max(top, 1u), 0x7Eu))) >> 23);
  }

  static FP4_DEVICE uint32_t round_four(Pair first, Pair second) {
    uint32_t bytes;
    asm("{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f16x2 a, %1;\n"
        "cvt.rn.satfinite.e4m3x2.f16x2 b, %2; mov.b32 %0, {a, b}; }"
        : "=r"(bytes)
        : "r"(first), "r"(second));
    return bytes;
  }

  Pair boosts_;
};

}  // namespace fp4::cuda::sm90
