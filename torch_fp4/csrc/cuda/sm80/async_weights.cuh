// The kinds of weights that gemm_mma_async.cu takes. Each says how a lane unpacks a run of 16
// elements with one scale, eight elements at a time and in memory order.
#pragma once

#include "cuda/common/fp8_weights.cuh"
#include "cuda/common/native_e2m1.cuh"

namespace fp4::cuda {

template <Format kScaleFormat, Dtype kOperands>
struct Fp4Weights {
  static constexpr Format kFormat = kScaleFormat;
  static constexpr Dtype kStored = Dtype::e2m1, kType = kOperands;
  static constexpr float kCorrection = kSumCorrection<kFormat>;

  static FP4_DEVICE Pair scales(uint32_t bytes) {
    return decode_weight_scales<kFormat, kType>(bytes);
  }

  // `decode_word` pairs each code with the one 16 bits above it. Shuffling two words so that those
  // are neighbours along k takes six instructions, where permuting as much of x would take eight.
  static FP4_DEVICE void unpack(uint2 run, int word, Pair scale, Pair* pairs) {
    const uint32_t a = run.x, b = run.y;
    const uint32_t even = select_bits(0x0F0F0F0F, a, b << 4),
                   odd = select_bits(0x0F0F0F0F, a >> 4, b);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Pair of_both[4];
      decode_word<kType>(permute_bytes(even, odd, half ? 0x7632 : 0x5410), scale, of_both);
      pairs[2 * half] = of_both[word], pairs[2 * half + 1] = of_both[2 + word];
    }
  }
};

#if FP4_NATIVE_E2M1
// Blackwell converts codes in hardware, but only to float16.
template <>
struct Fp4Weights<Format::nvfp4, Dtype::float16> {
  static constexpr Format kFormat = Format::nvfp4;
  static constexpr Dtype kStored = Dtype::e2m1, kType = Dtype::float16;
  static constexpr float kCorrection = 1;

  static FP4_DEVICE Pair scales(uint32_t bytes) { return decode_scales_natively(bytes); }
  static FP4_DEVICE void unpack(uint2 run, int word, Pair scale, Pair* pairs) {
    decode_word_natively(word ? run.y : run.x, scale, pairs);
  }
};
#endif

struct Fp8Weights {
  static constexpr Format kFormat = Format::mxfp4;
  static constexpr Dtype kStored = Dtype::e4m3, kType = Dtype::bfloat16;
  static constexpr float kCorrection = kFp8SumCorrection;

  static FP4_DEVICE Pair scales(uint32_t bytes) { return decode_scales<kFormat>(bytes); }

  static FP4_DEVICE void unpack(uint4 run, int word, Pair scale, Pair* pairs) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] = decode_fp8_pair(word ? run.z : run.x, word ? run.w : run.y, i, scale);
  }
};

}  // namespace fp4::cuda
