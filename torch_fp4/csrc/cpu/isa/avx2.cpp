// The kernels for x86-64 with AVX2, FMA and F16C. kernels/vector.h describes the policy.
#include <immintrin.h>

#include "cpu/kernels/instantiate.h"

namespace fp4::cpu {
namespace {

struct Avx2 {
  static constexpr const char* kName = "avx2";
  static constexpr int kLanes = 8;
  static constexpr int kRegisters = 16;
  using Floats = float __attribute__((vector_size(32)));
  using Words = uint32_t __attribute__((vector_size(32)));

  static FP4_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static FP4_INLINE Floats broadcast(float value) { return _mm256_set1_ps(value); }

  static FP4_INLINE float sum_lanes(Floats a) {
    const __m128 four = _mm256_castps256_ps128(a) + _mm256_extractf128_ps(a, 1);
    const __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
  }

  // Broadcasts need only a load port and a blend takes any port, which spares the shuffle ports.
  template <class ValueOf>
  static FP4_INLINE Floats fill_segments(ValueOf value_of) {
    return _mm256_blend_ps(broadcast(value_of(0)), broadcast(value_of(1)), 0xF0);
  }

  template <class T>
  static FP4_INLINE Words load_segments(const T* data, int64_t stride) {
    return Words(_mm256_inserti128_si256(_mm256_castsi128_si256(load<__m128i>(data)),
                                         load<__m128i>(data + stride), 1));
  }

  template <int kBits>
  static FP4_INLINE Halves<Words> interleave(Words first, Words second) {
    const __m256i a = __m256i(first), b = __m256i(second);
    if constexpr (kBits == 8) {
      return {Words(_mm256_unpacklo_epi8(a, b)), Words(_mm256_unpackhi_epi8(a, b))};
    } else if constexpr (kBits == 16) {
      return {Words(_mm256_unpacklo_epi16(a, b)), Words(_mm256_unpackhi_epi16(a, b))};
    } else {
      return {Words(_mm256_unpacklo_epi32(a, b)), Words(_mm256_unpackhi_epi32(a, b))};
    }
  }

  static FP4_INLINE Halves<Words> e2m1_to_bfloat16(Words codes) {
    const auto look_up = [&](uint64_t positive, uint64_t negative) {
      const __m256i table = _mm256_setr_epi64x(positive, negative, positive, negative);
      return Words(_mm256_shuffle_epi8(table, __m256i(codes)));
    };
    return {look_up(kLowBytes, kLowBytes), look_up(kHighBytes, kHighBytes | kSignBytes)};
  }
};

}  // namespace

const InstructionSet kAvx2 = kInstructionSet<Avx2>;

}  // namespace fp4::cpu
