// The kernels for any little-endian CPU, in 128-bit generic vectors, which become SSE2 on x86-64
// and NEON on AArch64. kernels/vector.h describes the policy.
#include "cpu/kernels/instantiate.h"

namespace fp4::cpu {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

#if defined(__clang__)
#define FP4_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define FP4_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, decltype(a){__VA_ARGS__})
#endif

struct Portable {
  static constexpr const char* kName = "portable";
  static constexpr int kLanes = 4;
  static constexpr int kRegisters = 16;
  using Floats = float __attribute__((vector_size(16)));
  using Words = uint32_t __attribute__((vector_size(16)));
  using Shorts = uint16_t __attribute__((vector_size(16)));
  using Bytes = int8_t __attribute__((vector_size(16)));

  // Unfused, the product is still exact for every x but float32.
  static FP4_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
  static FP4_INLINE Floats broadcast(float value) { return Floats{value, value, value, value}; }
  static FP4_INLINE float sum_lanes(Floats a) { return (a[0] + a[2]) + (a[1] + a[3]); }

  template <class ValueOf>
  static FP4_INLINE Floats fill_segments(ValueOf value_of) {
    return broadcast(value_of(0));
  }

  static FP4_INLINE Words load_segments(const void* data, int64_t) { return load<Words>(data); }

  template <int kBits>
  static FP4_INLINE Halves<Words> interleave(Words first, Words second) {
    if constexpr (kBits == 8) {
      const Bytes a = Bytes(first), b = Bytes(second);
      return {
          Words(FP4_SHUFFLE(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23)),
          Words(FP4_SHUFFLE(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31))};
    } else if constexpr (kBits == 16) {
      const Shorts a = Shorts(first), b = Shorts(second);
      return {Words(FP4_SHUFFLE(a, b, 0, 8, 1, 9, 2, 10, 3, 11)),
              Words(FP4_SHUFFLE(a, b, 4, 12, 5, 13, 6, 14, 7, 15))};
    } else {
      return {FP4_SHUFFLE(first, second, 0, 4, 1, 5), FP4_SHUFFLE(first, second, 2, 6, 3, 7)};
    }
  }

  // The magnitudes are 0000, 3F00, 3F80, 3FC0, 4000, 4040, 4080 and 40C0. A comparison gives -1.
  static FP4_INLINE Halves<Words> e2m1_to_bfloat16(Words codes) {
    const Bytes magnitude = Bytes(codes & 0x07070707);
    const Words low = (codes & 0x03030303) << 6 & Words(magnitude > 1);
    const Words high = Words(((magnitude > 0) & 0x3F) - (magnitude > 3));
    return {low, high | (codes & 0x08080808) << 4};
  }
};

}  // namespace

const InstructionSet kPortable = kInstructionSet<Portable>;

}  // namespace fp4::cpu
