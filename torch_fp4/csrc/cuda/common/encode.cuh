// Quantises a piece (32 consecutive elements) to exactly the bytes that core/quantize.h defines.
#pragma once

#include "core/search.h"
#include "cuda/common/native_e2m1.cuh"
#include "cuda/common/pieces.cuh"

namespace fp4::cuda {

// Divides many values by the same divisor, in four instructions each. The quotient gets the same
// code as an IEEE division's would: one correction step makes it exact wherever the code is in
// doubt.
class Divider {
 public:
  FP4_DEVICE explicit Divider(float divisor)
      // Away from float32's limits, the remainder neither underflows nor overflows.
      : shift_(divisor < 0x1p-60f  ? 0x1p80f
               : divisor > 0x1p60f ? 0x1p-80f
                                   : 1.0f),
        divisor_(fminf(fmaxf(divisor * shift_, 0x1p-100f), 0x1p100f)),
        reciprocal_(1.0f / divisor_) {}

  FP4_DEVICE float operator()(float magnitude) const {
    const float value = __fmul_rn(magnitude, shift_);
    const float estimate = __fmul_rn(value, reciprocal_);
    return fmaf(fmaf(-estimate, divisor_, value), reciprocal_, estimate);
  }

 private:
  float shift_, divisor_, reciprocal_;
};

// The codes of the eight elements from `first` on.
template <Dtype kDtype>
FP4_DEVICE uint32_t encode_word(const FloatPiece<kDtype>& x, int first, const Divider& divide) {
  uint32_t word = 0;
#pragma unroll
  for (int i = first + 7; i >= first; --i) {
    word = __funnelshift_l(__float_as_uint(x[i]), word, 1) * 8;
#if FP4_NATIVE_E2M1
    if (i % 2 == 0) word |= encode_natively(divide(fabsf(x[i])), divide(fabsf(x[i + 1]))) & 0x77;
#else
    word += encode_e2m1_magnitude(divide(fabsf(x[i])));
#endif
  }
  return word;
}

// `Rule::search` needs kSearch.
template <Format kFormat, bool kSearch = false, Dtype kDtype>
FP4_DEVICE PackedPiece quantize_piece(const FloatPiece<kDtype>& x, Rule rule, float global_scale) {
  constexpr int kBlock = block_size(kFormat);
  const uint32_t flip = signbit(global_scale) ? 0x88888888 : 0;
  PackedPiece piece = {};
#pragma unroll
  for (int first = 0; first < kPiece; first += kBlock) {
    uint8_t scale =
        choose_scale<kFormat>(rule, x.template largest_bits<kBlock>(first), global_scale);
    if constexpr (kSearch) {
      float block[kBlock];
#pragma unroll
      for (int i = 0; i < kBlock; ++i) block[i] = x[first + i];
      scale = search_scale<kFormat>(block, scale, global_scale);
    }
    const Divider divide(decode_scale(kFormat, scale) * fabsf(global_scale));
    piece.scales |= scale << first / kBlock * 8;
#pragma unroll
    for (int start = first; start < first + kBlock; start += 8) {
      const uint32_t word = encode_word(x, start, divide);
      piece.words[start / 8] = scale == nan_scale(kFormat) ? 0 : word ^ flip;
    }
  }
  return piece;
}

// A fast form of `quantize_piece` for the commonest case: bfloat16 to MXFP4 with no global scale.
// It works on two elements at a time and stays in bfloat16. Inf and NaN become NaN, and values
// above 2^121 may overflow.
class Mxfp4Rounder {
 public:
  // One of the two values has the block's largest magnitude. Its power of two, which the default
  // rule rounds up from a significand of 1.75 on, is four times the scale.
  FP4_DEVICE explicit Mxfp4Rounder(Pair largest) {
    const Pair both = larger_magnitudes(largest, permute_bytes(largest, 0, 0x1032));
    binade_ = larger_magnitudes(both + 0x00200020 & 0x7F807F80, power_of_two_pair(-125));
  }

  // Of a finite block.
  FP4_DEVICE uint32_t scale() const { return (binade_ >> 23) - 2; }

  // Rounds to a code times the scale. Under that scale nothing needs clipping.
  //
  // Subtracting 64 times a number from it, and adding that back, rounds it to one mantissa bit.
  // Below the scale the codes are evenly spaced, so 65 times the scale is used there instead. With
  // 64 times the scale, the difference would fall into a finer binade.
  FP4_DEVICE Pair operator()(Pair pair) const {
    const Pair least = multiply_pairs(binade_, power_of_two_pair(-2) + 0x00020002);
    const Pair large = raise_magnitudes(pair, least);
    const Pair difference = multiply_add_pairs(large, power_of_two_pair(6) | kPairSigns, pair);
    return multiply_add_pairs(large, power_of_two_pair(6), difference);
  }

 private:
  Pair binade_;
};

}  // namespace fp4::cuda
