// The kinds of weights that gemm_mma_async.cu takes. Each says how a lane unpacks its piece of a
// row, one word (eight elements) at a time, and in which order it then wants x.
#pragma once

#include "cuda/common/activations.cuh"
#include "cuda/common/fp8_weights.cuh"

namespace fp4::cuda {

template <Format kScaleFormat, Dtype kOperands>
struct Fp4Weights {
  static constexpr Format kFormat = kScaleFormat;
  static constexpr Dtype kStored = Dtype::e2m1, kType = kOperands;
  static constexpr float kCorrection = kSumCorrection<kFormat>;

  static FP4_DEVICE Pair scales(uint32_t bytes) {
    return decode_weight_scales<kFormat, kType>(bytes);
  }
  static FP4_DEVICE void unpack(const uint4 (&piece)[1], int word, Pair scales, Pair* pairs) {
    decode_word<kType>((&piece->x)[word], broadcast_half(scales, scale_of_word<kFormat>(word)),
                       pairs);
  }
  static FP4_DEVICE uint4 arrange(uint4 x) { return to_word_order(x); }
};

#if FP4_NATIVE_E2M1
// Blackwell converts codes in hardware, but only to float16.
template <>
struct Fp4Weights<Format::nvfp4, Dtype::float16> {
  static constexpr Format kFormat = Format::nvfp4;
  static constexpr Dtype kStored = Dtype::e2m1, kType = Dtype::float16;
  static constexpr float kCorrection = 1;

  static FP4_DEVICE Pair scales(uint32_t bytes) { return decode_scales_natively(bytes); }
  static FP4_DEVICE void unpack(const uint4 (&piece)[1], int word, Pair scales, Pair* pairs) {
    decode_word_natively((&piece->x)[word], broadcast_half(scales, scale_of_word<kFormat>(word)),
                         pairs);
  }
  static FP4_DEVICE uint4 arrange(uint4 x) { return x; }
};
#endif

struct Fp8Weights {
  static constexpr Format kFormat = Format::mxfp4;
  static constexpr Dtype kStored = Dtype::e4m3, kType = Dtype::bfloat16;
  static constexpr float kCorrection = kFp8SumCorrection;

  static FP4_DEVICE Pair scales(uint32_t bytes) { return decode_scales<kFormat>(bytes); }

  static FP4_DEVICE void unpack(const uint4 (&piece)[2], int word, Pair scales, Pair* pairs) {
    const uint32_t* eight = &piece[word / 2].x + word % 2 * 2;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] = decode_fp8_pair(eight[0], eight[1], i, broadcast_half(scales, 0));
  }

  static FP4_DEVICE uint4 arrange(uint4 x) { return x; }
};

}  // namespace fp4::cuda
