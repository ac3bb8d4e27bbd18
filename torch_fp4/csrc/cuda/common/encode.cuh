// Quantises a piece, to exactly the bytes that core/quantize.h defines.
#pragma once

#include "core/search.h"
#include "cuda/common/native_e2m1.cuh"
#include "cuda/common/pieces.cuh"

namespace fp4::cuda {

// Divides many values by one, in four instructions each. The quotient gets the code that an IEEE
// division's would: one correction step makes it exact wherever the code is in doubt.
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

// Only with kSearch is `Rule::search` served.
template <Format kFormat, bool kSearch = false, Dtype kDtype>
FP4_DEVICE PackedPiece quantize_piece(const FloatPiece<kDtype>& x, Rule rule, float global_scale) {
  constexpr int kBlock = block_size(kFormat);
  const uint32_t flip = signbit(global_scale) ? 0x88888888 : 0;
  PackedPiece piece = {};
#pragma unroll
  for (int first = 0; first < kPiece; first += kBlock) {
    uint8_t scale = choose_scale<kFormat>(rule, x.largest_bits(first, kBlock), global_scale);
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

// `quantize_piece` for the commonest case, bfloat16 to MXFP4 with no global scale, at a quarter of
// the cost. All is exact in bfloat16, two elements at a time.
class Mxfp4Rounder {
 public:
  FP4_DEVICE explicit Mxfp4Rounder(const FloatPiece<Dtype::bfloat16>& x)
      : scale(scale_of(x.largest_bits(0, kPiece))), inverse_((254 - scale) * 0x00800080) {}

  // The magnitudes of a pair's codes. Adding 64 times a binade leaves one bit of its mantissa.
  FP4_DEVICE Pair magnitudes(Pair pair) const {
    const __nv_bfloat162 scaled = __habs2(as_bfloat162(multiply_pairs(pair, inverse_)));
    const Pair clipped = as_pair(__hmin2(scaled, as_bfloat162(power_of_two_pair(2) | 0x00400040)));
    const Pair binade =
        as_pair(__hmax2(as_bfloat162(clipped & 0x7F807F80), as_bfloat162(power_of_two_pair(0))));
    const Pair raised = multiply_add_pairs(binade, power_of_two_pair(6), clipped);
    return multiply_add_pairs(binade, power_of_two_pair(6) | kPairSigns, raised);
  }

  uint32_t scale;

 private:
  // `choose_scale` by the default rule, with no branch.
  static FP4_DEVICE uint32_t scale_of(uint32_t largest_bits) {
    return largest_bits >= kInfinityBits ? nan_scale(Format::mxfp4)
                                         : max((largest_bits + 0x200000) >> 23, 2u) - 2;
  }

  Pair inverse_;
};

}  // namespace fp4::cuda
