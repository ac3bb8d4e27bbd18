// The "search" rule: of a few scale bytes around the default one, the one with the least squared
// error. Every operation is rounded on its own and in a fixed order, so all devices agree.
#pragma once

#include "core/quantize.h"

// A GPU keeps an array in registers only if its loops are unrolled; GCC vectorises only if not.
#if defined(__CUDACC__) || defined(__HIPCC__)
#define FP4_ELEMENT_LOOP
#else
#define FP4_ELEMENT_LOOP _Pragma("GCC unroll 1")
#endif

namespace fp4 {

// The bytes to try, relative to the default one, which maps the block's largest value to about 6.
// A lower one clips that value. Six E4M3 steps up map it to about 4, where the codes lie closer.
FP4_INLINE constexpr int search_steps_down(Format format) {
  return format == Format::nvfp4 ? 2 : 1;
}
FP4_INLINE constexpr int search_steps_up(Format format) { return format == Format::nvfp4 ? 6 : 1; }

// nvcc would fuse a plain product with the sum that follows it. Host code is built not to.
FP4_INLINE float unfused_product(float a, float b) {
#if defined(__CUDA_ARCH__)
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

// The value of `encode_e2m1_magnitude`. It has no `?:`, so that loops over it vectorise.
FP4_INLINE float round_to_e2m1(float magnitude) {
  constexpr int32_t kOne = 0x3F800000, kSix = 0x40C00000;
  const auto positive_part = [](int32_t value) { return value & ~(value >> 31); };
  const int32_t clipped = kSix - positive_part(kSix - bit_cast<int32_t>(magnitude));
  const uint32_t binade = (kOne + positive_part(clipped - kOne)) & kInfinityBits;
  // The last place of 2^22 times the binade is the spacing of its codes.
  const float rounder = bit_cast<float>(binade + (22u << 23));
  return bit_cast<float>(clipped) + rounder - rounder;
}

// The squared error of a block of magnitudes under the scale 1 / `inverse_scale`.
template <int kBlock>
FP4_INLINE float squared_error(const float (&magnitudes)[kBlock], float inverse_scale) {
  float squares[kBlock];
  FP4_ELEMENT_LOOP
  for (int i = 0; i < kBlock; ++i) {
    const float scaled = unfused_product(magnitudes[i], inverse_scale);
    const float error = scaled - round_to_e2m1(scaled);
    squares[i] = unfused_product(error, error);
  }
  float sums[4];
  FP4_ELEMENT_LOOP
  for (int i = 0; i < 4; ++i) {
    sums[i] = squares[i];
    for (int j = 4; j < kBlock; j += 4) sums[i] += squares[i + j];
  }
  const float sum = (sums[0] + sums[2]) + (sums[1] + sums[3]);
  return sum / (inverse_scale * inverse_scale);
}

// The best scale byte for the `block_size(kFormat)` values of `block`. `default_scale` is what
// `choose_scale` gave them; it stays unless another is better, as for a block of zeros.
template <Format kFormat>
FP4_INLINE uint8_t search_scale(const float* block, uint8_t default_scale, float global_scale) {
  constexpr int kBlock = block_size(kFormat);
  constexpr int kLowest = kFormat == Format::nvfp4 ? 1 : 0;  // the E4M3 byte 0 is zero
  // A gain smaller than this may be an artefact of rounding.
  constexpr float kMargin = 1 - 0x1p-12f;
  if (default_scale == nan_scale(kFormat)) return default_scale;

  // In units of the default scale, squares neither overflow nor vanish. An error that is Inf or
  // NaN, as under a global scale of zero, loses every comparison.
  const float unit = decode_scale(kFormat, default_scale);
  const float divisor = unit * global_scale;
  float magnitudes[kBlock];
  for (int i = 0; i < kBlock; ++i)
    magnitudes[i] = bit_cast<float>(magnitude_bits(block[i] / divisor));

  uint8_t best = default_scale;
  float least = squared_error(magnitudes, 1.0f) * kMargin;
  for (int step = -search_steps_down(kFormat); step <= search_steps_up(kFormat); ++step) {
    const int scale = default_scale + step;
    if (step == 0 || scale < kLowest || scale >= nan_scale(kFormat)) continue;
    const float error = squared_error(magnitudes, unit / decode_scale(kFormat, uint8_t(scale)));
    best = error < least ? uint8_t(scale) : best;
    least = error < least ? error : least;
  }
  return best;
}

}  // namespace fp4
