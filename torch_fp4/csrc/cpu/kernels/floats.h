// Conversions between float32 and the narrower float types. They have no branches, so that loops
// over them vectorise, and meet no float32 subnormal, so that flushing those changes nothing.
#pragma once

#include "core/quantize.h"
#include "cpu/kernels/vector.h"

namespace fp4::cpu {

// Compilers will not vectorise a `?:` whose arms hold float arithmetic, in case it traps.
FP4_INLINE uint32_t select(bool condition, uint32_t if_true, uint32_t if_false) {
  const uint32_t mask = -uint32_t(condition);
  return (if_true & mask) | (if_false & ~mask);
}

FP4_INLINE float decode_bfloat16(uint16_t bits) { return bit_cast<float>(uint32_t(bits) << 16); }

FP4_INLINE float decode_float16(uint16_t bits) {
  const int32_t magnitude = bits & 0x7FFF;
  const uint32_t normal = (magnitude << 13) + (magnitude < 0x7C00 ? 112u << 23 : 224u << 23);
  const uint32_t subnormal = bit_cast<uint32_t>(float(magnitude) * 0x1p-24f);
  return bit_cast<float>(select(magnitude < 0x400, subnormal, normal) | (bits & 0x8000u) << 16);
}

// Rounds to nearest even.
FP4_INLINE uint16_t encode_bfloat16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  const uint32_t rounded = bits + 0x7FFF + (bits >> 16 & 1);
  return uint16_t(select(magnitude_bits(value) > kInfinityBits, kNanBits, rounded) >> 16);
}

// Rounds to nearest even.
FP4_INLINE uint16_t encode_float16(float value) {
  const uint32_t magnitude = magnitude_bits(value);
  const uint32_t normal = (magnitude - (112u << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  // The last place of 0.5 is 2^-24, the step of float16's subnormals.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) & 0x7FF;
  const uint32_t finite = select(magnitude < 113u << 23, subnormal, normal);
  const uint32_t special = select(magnitude > kInfinityBits, 0x7E00, 0x7C00);
  return uint16_t(select(magnitude < 143u << 23, finite, special) |
                  (bit_cast<uint32_t>(value) >> 16 & 0x8000));
}

FP4_INLINE constexpr int bytes_per_element(Dtype dtype) { return bits_per_element(dtype) / 8; }

// Reads `count` floats of any type but e2m1.
template <class Isa>
FP4_NO_INLINE void widen(Dtype dtype, const uint8_t* source, int count, float* __restrict values) {
  if (dtype == Dtype::bfloat16) {
    for (int i = 0; i < count; ++i) values[i] = decode_bfloat16(load<uint16_t>(source + 2 * i));
  } else if (dtype == Dtype::float16) {
    for (int i = 0; i < count; ++i) values[i] = decode_float16(load<uint16_t>(source + 2 * i));
  } else if (dtype == Dtype::float32) {
    memcpy(values, source, count * sizeof(float));
  } else {
    for (int i = 0; i < count; ++i) values[i] = decode_e4m3(source[i]);
  }
}

// Writes `count` floats as bfloat16, float16 or float32.
template <class Isa>
FP4_NO_INLINE void narrow(const float* __restrict values, int count, Dtype dtype, uint8_t* target) {
  if (dtype == Dtype::bfloat16) {
    for (int i = 0; i < count; ++i) store(target + 2 * i, encode_bfloat16(values[i]));
  } else if (dtype == Dtype::float16) {
    for (int i = 0; i < count; ++i) store(target + 2 * i, encode_float16(values[i]));
  } else {
    memcpy(target, values, count * sizeof(float));
  }
}

}  // namespace fp4::cpu
