// What the kernels ask of an instruction set. They use the compiler's generic vectors for
// arithmetic, and a policy `Isa` for the few operations that those express badly:
//
//   kLanes                     floats in a vector, which is one or more 128-bit segments
//   kRegisters                 how many vector registers there are
//   Floats, Words              vectors of float and of uint32_t
//   fma(a, b, c)               a * b + c
//   sum_lanes(a)               the sum of all lanes
//   broadcast(value)           one float in every lane
//   fill_segments(value_of)    the float `value_of(i)` in every lane of segment i
//   load_segments(p, stride)   segment i from p + i * stride
//   interleave<kBits>(a, b)    elements of a and b in turn, within each segment
//   e2m1_to_bfloat16(codes)    from one code per byte, the low and the high bytes of the values
//
// A policy lives in an unnamed namespace, and every function in kernels/ is a template on it or
// is always inlined. So the linker can never hand code built with wide flags to a portable caller.
// For the same reason nothing here uses the standard library's templates.
#pragma once

#include "core/formats.h"

#define FP4_UNROLL _Pragma("GCC unroll 16")
#define FP4_NO_UNROLL _Pragma("GCC unroll 1")
#define FP4_NO_INLINE __attribute__((noinline))

namespace fp4::cpu {

template <class Vector>
struct Halves {
  Vector low, high;
};

// Tables for `e2m1_to_bfloat16`. As bfloat16, the eight magnitudes are 0000, 3F00, 3F80, 3FC0,
// 4000, 4040, 4080 and 40C0.
constexpr uint64_t kLowBytes = 0xC0804000'C0800000, kHighBytes = 0x40404040'3F3F3F00;
constexpr uint64_t kSignBytes = 0x80808080'80808080;

template <class T>
FP4_INLINE T load(const void* source) {
  T value;
  memcpy(&value, source, sizeof(T));
  return value;
}

template <class T>
FP4_INLINE void store(void* target, const T& value) {
  memcpy(target, &value, sizeof(T));
}

// In a loop of look-ups, stops the compiler from vectorising it into a much slower gather.
FP4_INLINE void keep_scalar() { asm volatile(""); }

// The same pointer, about which the compiler knows nothing.
FP4_INLINE const float* opaque(const float* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// The address is an integer because it may lie outside every array.
FP4_INLINE void prefetch(uintptr_t address, int bytes) {
  constexpr int kCacheLineBytes = 64;
  for (int byte = 0; byte < bytes; byte += kCacheLineBytes)
    __builtin_prefetch(reinterpret_cast<const void*>(address + byte));
}

FP4_INLINE constexpr int at_most(int limit, int64_t count) {
  return count < limit ? int(count) : limit;
}

// How many of `left` rows to take next. The last two steps share theirs: one or two rows alone
// would leave the vector units idle.
FP4_INLINE constexpr int next_share(int limit, int left) {
  return left <= limit ? left : at_most(limit, ceil_div(left, 2));
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls `body(Constant<count>())`, for a count between 1 and kMax.
template <int kMax, class Body>
FP4_INLINE void with_constant(int count, Body body) {
  if (count == kMax) return body(Constant<kMax>());
  if constexpr (kMax > 1) with_constant<kMax - 1>(count, body);
}

}  // namespace fp4::cpu
