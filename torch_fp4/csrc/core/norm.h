// An RMS norm as a prologue: each row of x is normalised in float32, and rounded to its own type.
#pragma once

#include <cmath>

#include "core/formats.h"

namespace fp4 {

struct Norm {
  const uint8_t* weight = nullptr;  // k dense floats, aligned to 16 bytes; null if there is no norm
  Dtype dtype = Dtype::float32;
  float eps = 0;
  float shift = 0;

  FP4_INLINE constexpr explicit operator bool() const { return weight != nullptr; }

  // A sum that has overflowed gives NaN, where it would silently turn the row into zeros.
  FP4_INLINE float factor(float mean_square) const {
#ifdef __CUDA_ARCH__
    return rsqrtf(mean_square + eps) + 0 * mean_square;
#else
    return 1 / sqrtf(mean_square + eps) + 0 * mean_square;
#endif
  }

  FP4_INLINE float operator()(float x, float factor, float own_weight) const {
    return x * factor * (shift + own_weight);
  }
};

}  // namespace fp4
