// Dequantises FP4 codes to bfloat16, exactly and with no lookup table.
//
// A code's three magnitude bits are shifted into the low bits of a bfloat16's exponent and the top
// bit of its mantissa. That gives the value times 2^-126; the code for 0.5 becomes a subnormal. One
// packed multiply applies the block scale and cancels as much of the 2^-126 as bfloat16's range
// allows. The epilogue cancels the rest. A code times a scale has at most six significant bits, so
// nothing is rounded.
//
// NVFP4's values are exact in float16 too, so float16 x gets float16 weights in the same way.
#pragma once

#include <type_traits>

#include "core/formats.h"
#include "cuda/common/ptx.cuh"

namespace fp4::cuda {

// A piece is 32 consecutive elements of a row, which is four 32-bit words of codes. It is the unit
// that one lane loads and unpacks.
constexpr int kPiece = 32;

struct PackedPiece {
  uint32_t words[4];
  uint32_t scales;  // two bytes for NVFP4, one for MXFP4
};

template <Format kFormat>
constexpr int kScalesPerPiece = kPiece / block_size(kFormat);

template <Format kFormat>
using ScaleBytes = std::conditional_t<kScalesPerPiece<kFormat> == 2, uint16_t, uint8_t>;

// Which of a piece's scales covers one of its words.
template <Format kFormat>
FP4_DEVICE constexpr int scale_of_word(int word) {
  return word * 8 / block_size(kFormat);
}

constexpr int kCodeDeficitLog2 = 126;

// Scales are multiplied by this power of two, the boost. It is the largest that keeps every exact
// scale finite: those go up to 448 in NVFP4, and to 2^32 in MXFP4.
template <Format kFormat>
constexpr int kScaleBoostLog2 = kFormat == Format::nvfp4 ? 119 : 95;

// The factor that the epilogue must still apply to a sum over unpacked weights.
template <Format kFormat>
constexpr float kSumCorrection = float(1ull << (kCodeDeficitLog2 - kScaleBoostLog2<kFormat>));

// The scale bytes `2 * half` and `2 * half + 1` of a word as a pair, times 2^kBoostLog2.
template <Format kFormat, int kBoostLog2 = kScaleBoostLog2<kFormat>>
FP4_DEVICE Pair decode_scales(uint32_t bytes, int half = 0) {
  // In both formats an Inf times zero makes the NaN, which costs less than a comparison.
  if constexpr (kFormat == Format::nvfp4) {
    const uint32_t extended = permute_bytes(bytes, 0, half ? 0xB3A2 : 0x9180);
    const Pair times_128 = multiply_pairs(extended << 4 & 0x87F087F0, power_of_two_pair(127));
    // Read as a number the NaN byte is 480, the only scale that this factor overflows.
    const Pair overflow = multiply_pairs(times_128, power_of_two_pair(112) | 0x00100010);
    return multiply_add_pairs(times_128, power_of_two_pair(kBoostLog2 - 7),
                              multiply_pairs(overflow, 0));
  } else {
    const Pair scales = permute_bytes(bytes, 0, half ? 0x4342 : 0x4140) << 7;
    return multiply_add_pairs(scales, power_of_two_pair(kBoostLog2), multiply_pairs(scales, 0));
  }
}

// A piece's scales, for `decode_word` of the same type.
template <Format kFormat, Dtype kType>
FP4_DEVICE Pair decode_weight_scales(uint32_t bytes) {
  if constexpr (kType == Dtype::bfloat16) {
    return decode_scales<kFormat>(bytes);
  } else {
    // The codes come out times 2^-14, so a boost of 2^7 leaves the same correction.
    static_assert(kFormat == Format::nvfp4 && kSumCorrection<kFormat> == 128);
    const Pair over_256 = permute_bytes(bytes, 0, 0x9180) << 7 & 0xBF80BF80;
    const Pair overflow =
        multiply_pairs<kType>(over_256, power_of_two_pair<kType>(15) | 0x00800080);
    return multiply_add_pairs<kType>(over_256, power_of_two_pair<kType>(15),
                                     multiply_pairs<kType>(overflow, 0));
  }
}

namespace detail {

constexpr uint32_t kCodeBits = 0x81C081C0;

// Separates the signs from the magnitudes of the two codes in a byte, in both halves of a word.
// `signs` has that byte at bit 8, and `magnitudes` has it at bit 2. The high code lands at its
// place in the bfloat16, and the low code four bits below. The caller must mask the other bits.
FP4_DEVICE uint32_t spread_codes(uint32_t signs, uint32_t magnitudes) {
  return select_bits(0x88008800, signs, magnitudes);
}

// In a float16 a code lies within the upper byte. These put the high or the low code of each byte
// in that form, for the caller to mask.
constexpr uint32_t kFloat16CodeBits = 0x8E008E00;
FP4_DEVICE uint32_t high_codes(uint32_t word) { return select_bits(0x80808080, word, word >> 3); }
FP4_DEVICE uint32_t low_codes(uint32_t word) {
  return select_bits(0x80808080, word << 4, word << 1);
}

}  // namespace detail

// Unpacks eight codes and multiplies them by `scale`. The result is in word order: pair j holds
// elements j and j + 4. A dot product allows any order of k, and this one needs no byte permutes.
template <Dtype kType = Dtype::bfloat16>
FP4_DEVICE void decode_word(uint32_t word, Pair scale, Pair* pairs) {
  using namespace detail;
  if constexpr (kType == Dtype::bfloat16) {
    const uint32_t even = spread_codes(word << 8, word << 2), odd = spread_codes(word, word >> 6);
    pairs[0] = multiply_pairs(even << 4 & kCodeBits, scale);
    pairs[1] = multiply_pairs(even & kCodeBits, scale);
    pairs[2] = multiply_pairs(odd << 4 & kCodeBits, scale);
    pairs[3] = multiply_pairs(odd & kCodeBits, scale);
  } else {
    const uint32_t low = low_codes(word), high = high_codes(word);
    pairs[0] = multiply_pairs<kType>(low << 8 & kFloat16CodeBits, scale);
    pairs[1] = multiply_pairs<kType>(high << 8 & kFloat16CodeBits, scale);
    pairs[2] = multiply_pairs<kType>(low & kFloat16CodeBits, scale);
    pairs[3] = multiply_pairs<kType>(high & kFloat16CodeBits, scale);
  }
}

// Unpacks byte `index` of each of two words and multiplies by `scale`. The result is in memory
// order: a pair holds the two codes of one byte.
template <Dtype kType>
FP4_DEVICE void decode_bytes(uint32_t word_a, uint32_t word_b, int index, Pair scale, Pair& pair_a,
                             Pair& pair_b) {
  using namespace detail;
  if constexpr (kType == Dtype::bfloat16) {
    const uint32_t bytes = permute_bytes(word_a, word_b, 0x4400 + 0x1111 * index);
    const uint32_t high = spread_codes(bytes, bytes << 2), low = high << 4;
    pair_a = multiply_pairs(permute_bytes(low, high, 0x5410) & kCodeBits, scale);
    pair_b = multiply_pairs(permute_bytes(low, high, 0x7632) & kCodeBits, scale);
  } else {
    const uint32_t bytes = permute_bytes(word_a, word_b, 0x0404 + 0x1111 * index);
    const uint32_t codes = high_codes(select_bits(0xFFFF0000, bytes, bytes << 4));
    pair_a = multiply_pairs<kType>(codes & kFloat16CodeBits, scale);
    pair_b = multiply_pairs<kType>(codes << 8 & kFloat16CodeBits, scale);
  }
}

// Adds to `sums` the products of a piece of two weight rows with kColumns pieces of activations.
// The kernel decides which rows, tokens and k each lane brings.
template <Format kFormat, Dtype kType, int kColumns>
FP4_DEVICE void multiply_piece(const PackedPiece (&rows)[2], const Pair (&x)[kColumns][kPiece / 2],
                               float (&sums)[kColumns][4]) {
  const Pair scales[2] = {decode_weight_scales<kFormat, kType>(rows[0].scales),
                          decode_weight_scales<kFormat, kType>(rows[1].scales)};
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    Pair w[2][4];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      decode_word<kType>(rows[row].words[word],
                         broadcast_half(scales[row], scale_of_word<kFormat>(word)), w[row]);
    }
#pragma unroll
    for (int pair = 0; pair < 4; pair += 2) {
#pragma unroll
      for (int column = 0; column < kColumns; ++column)
        mma<kType>(sums[column], w[0] + pair, w[1] + pair, x[column] + 4 * word + pair);
    }
  }
}

}  // namespace fp4::cuda
