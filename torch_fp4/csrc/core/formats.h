// The number formats: E2M1 codes, E4M3 and E8M0 block scales, and the float types around them.
// Plain scalar code that compiles for the host and for the device.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define FP4_INLINE __host__ __device__ __forceinline__
#else
// Always inlined, so that a copy compiled with wider CPU flags is never shared between files.
#define FP4_INLINE inline __attribute__((always_inline))
#endif

namespace fp4 {

enum class Format : uint8_t { nvfp4, mxfp4 };

// Element types. `e2m1` is two codes to a byte, low nibble first.
enum class Dtype : uint8_t { bfloat16, float16, float32, e4m3, e2m1 };

FP4_INLINE constexpr int block_size(Format format) { return format == Format::nvfp4 ? 16 : 32; }

FP4_INLINE constexpr int bits_per_element(Dtype dtype) {
  return dtype == Dtype::float32 ? 32 : dtype == Dtype::e4m3 ? 8 : dtype == Dtype::e2m1 ? 4 : 16;
}

template <class T, class U>
FP4_INLINE constexpr T ceil_div(T value, U divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T, class U>
FP4_INLINE constexpr T round_up(T value, U multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class To, class From>
FP4_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

constexpr uint32_t kSignBit = 0x80000000;
constexpr uint32_t kInfinityBits = 0x7F800000;
constexpr uint32_t kNanBits = 0x7FC00000;

FP4_INLINE float decode_e2m1(uint32_t code) {
  // Nibble i of the constant is twice the value of code i.
  const float magnitude = 0.5f * float(0xC8643210u >> 4 * (code & 7) & 15);
  return bit_cast<float>(bit_cast<uint32_t>(magnitude) | (code & 8) << 28);
}

FP4_INLINE float decode_e4m3(uint8_t byte) {
  const uint32_t magnitude = byte & 0x7F;
  const uint32_t bits = magnitude == 0x7F ? kNanBits
                        : magnitude < 8   ? bit_cast<uint32_t>(float(magnitude) * 0x1p-9f)
                                          : (magnitude << 20) + (120u << 23);
  return bit_cast<float>(bits | uint32_t(byte & 0x80) << 24);
}

FP4_INLINE float decode_e8m0(uint8_t byte) {
  // Byte 0 is 2^-127, a float32 subnormal.
  return bit_cast<float>(byte == 0xFF ? kNanBits : byte == 0 ? 1u << 22 : uint32_t(byte) << 23);
}

FP4_INLINE float decode_scale(Format format, uint8_t byte) {
  return format == Format::nvfp4 ? decode_e4m3(byte) : decode_e8m0(byte);
}

}  // namespace fp4
