// What the kernels ask of an instruction set. They use the compiler's generic vectors for
// arithmetic, and a policy `Isa` for the few operations that those express badly:
//
//   kLanes                     floats in a vector; a vector is one or more 128-bit segments
//   Floats, Words, Ints        vectors of float, uint32_t and int32_t
//   fma(a, b, c)               a * b + c
//   min(a, b)                  a < b ? a : b
//   broadcast(pointer)         one float in every lane
//   load_segments(p, stride)   segment i from p + i * stride
//   load_words(p, stride)      lane i from p + i * stride
//   interleave<kBits>(a, b)    elements of a and b in turn, within each segment
//   e2m1_to_bfloat16(codes)    from one code per byte, the low and the high bytes of the values
//
// A policy lives in an unnamed namespace, and every function in kernels/ is a template on it or
// is always inlined. So the linker can never hand code built with wide flags to a portable caller.
// For the same reason nothing here uses the standard library's templates.
#pragma once

#include "core/formats.h"

#define FP4_UNROLL _Pragma("GCC unroll 16")
#define FP4_INLINE_LAMBDA __attribute__((always_inline))

namespace fp4::cpu {

template <class Vector>
struct Halves {
  Vector low, high;
};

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

FP4_INLINE constexpr int at_most(int limit, int64_t count) {
  return count < limit ? int(count) : limit;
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
