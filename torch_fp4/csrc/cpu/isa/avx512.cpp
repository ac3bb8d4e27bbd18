// The kernels for x86-64 with AVX-512 F, BW, DQ and VL. kernels/vector.h describes the policy.

// GCC 12 warns of the undefined vectors in its own intrinsics.
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>

#include "cpu/kernels/instantiate.h"

namespace fp4::cpu {
namespace {

struct Avx512 {
  static constexpr const char* kName = "avx512";
  static constexpr int kLanes = 16;
  static constexpr int kRegisters = 32;
  using Floats = float __attribute__((vector_size(64)));
  using Words = uint32_t __attribute__((vector_size(64)));

  static FP4_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static FP4_INLINE Floats broadcast(float value) { return _mm512_set1_ps(value); }
  static FP4_INLINE float sum_lanes(Floats a) { return _mm512_reduce_add_ps(a); }

  template <class ValueOf>
  static FP4_INLINE Floats fill_segments(ValueOf value_of) {
    Floats filled = broadcast(value_of(0));
    FP4_UNROLL
    for (int i = 1; i < 4; ++i)
      filled = _mm512_mask_mov_ps(filled, 0xF << 4 * i, broadcast(value_of(i)));
    return filled;
  }

  template <class T>
  static FP4_INLINE Words load_segments(const T* data, int64_t stride) {
    __m512i loaded = _mm512_zextsi128_si512(load<__m128i>(data));
    FP4_UNROLL
    for (int i = 1; i < 4; ++i)
      loaded = _mm512_mask_broadcast_i32x4(loaded, 0xF << 4 * i, load<__m128i>(data + i * stride));
    return Words(loaded);
  }

  template <int kBits>
  static FP4_INLINE Halves<Words> interleave(Words first, Words second) {
    const __m512i a = __m512i(first), b = __m512i(second);
    if constexpr (kBits == 8) {
      return {Words(_mm512_unpacklo_epi8(a, b)), Words(_mm512_unpackhi_epi8(a, b))};
    } else if constexpr (kBits == 16) {
      return {Words(_mm512_unpacklo_epi16(a, b)), Words(_mm512_unpackhi_epi16(a, b))};
    } else {
      return {Words(_mm512_unpacklo_epi32(a, b)), Words(_mm512_unpackhi_epi32(a, b))};
    }
  }

  static FP4_INLINE Halves<Words> e2m1_to_bfloat16(Words codes) {
    const auto look_up = [&](uint64_t positive, uint64_t negative) {
      const __m512i table = _mm512_set4_epi64(negative, positive, negative, positive);
      return Words(_mm512_shuffle_epi8(table, __m512i(codes)));
    };
    return {look_up(kLowBytes, kLowBytes), look_up(kHighBytes, kHighBytes | kSignBytes)};
  }
};

}  // namespace

const InstructionSet kAvx512 = kInstructionSet<Avx512>;

}  // namespace fp4::cpu
