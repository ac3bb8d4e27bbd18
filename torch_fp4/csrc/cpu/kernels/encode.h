// Quantises a span. Scales come from the definitions in core/. Codes come from `BlockEncoder`
// restated on vectors, operation for operation, because compilers do not vectorise its conditional
// float arithmetic. The limit is the vector ports.
#pragma once

#include "core/search.h"
#include "cpu/kernels.h"
#include "cpu/kernels/vector.h"

namespace fp4::cpu {

template <class Isa, Format kFormat>
class SpanEncoder {
 public:
  // Separate loops keep the slow chain from a maximum to its scale away from the work that waits
  // for it, so that many blocks are in flight at once.
  FP4_NO_INLINE static void encode(const float* values, int count, Rule rule, float global_scale,
                                   uint8_t* __restrict codes, uint8_t* __restrict scales) {
    const int blocks = count / kBlock;
    uint32_t largest[kSpanElements / kBlock];
    for (int block = 0; block < blocks; ++block)
      largest[block] = largest_magnitude(values + block * kBlock);
    for (int block = 0; block < blocks; ++block)
      scales[block] = choose_scale<kFormat>(rule, largest[block], global_scale);
    if (rule == Rule::search) {
      for (int block = 0; block < blocks; ++block)
        scales[block] = search_scale<kFormat>(values + block * kBlock, scales[block], global_scale);
    }
    alignas(64) uint32_t wide_codes[kSpanElements];
    for (int block = 0; block < blocks; ++block)
      encode_block(values + block * kBlock, scales[block], global_scale,
                   wide_codes + block * kBlock);
    for (int i = 0; i < count / 2; ++i)
      codes[i] = uint8_t(wide_codes[2 * i] | wide_codes[2 * i + 1] << 4);
  }

 private:
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr int kBlock = block_size(kFormat);

  static FP4_INLINE uint32_t largest_magnitude(const float* block) {
    int32_t largest = 0;  // signed, because SSE2 compares no other way
    FP4_NO_UNROLL         // unrolled first, the loop would not be vectorised
        for (int i = 0; i < kBlock; ++i) {
      const int32_t magnitude = int32_t(magnitude_bits(block[i]));
      largest = magnitude > largest ? magnitude : largest;
    }
    return uint32_t(largest);
  }

  static FP4_INLINE void encode_block(const float* block, uint8_t scale, float global_scale,
                                      uint32_t* codes) {
    const float divisor = decode_scale(kFormat, scale) * global_scale;
    const uint32_t flip = bit_cast<uint32_t>(global_scale) & kSignBit;
    const uint32_t keep = scale == nan_scale(kFormat) ? 0 : 15;
    FP4_UNROLL
    for (int i = 0; i < kBlock; i += Isa::kLanes) {
      const Floats values = load<Floats>(block + i);
      const Words quotients = Words(values / divisor) & Words(values != 0.0f) & ~kSignBit;
      const Words signs = (Words(values) ^ flip) >> 28 & 8;
      store(codes + i, (encode_magnitudes(Floats(quotients)) | signs) & keep);
    }
  }

  // A NaN loses every comparison, and so saturates.
  static FP4_INLINE Words encode_magnitudes(Floats magnitudes) {
    constexpr float kRounder = 0x1p23f;
    const auto lower = [](Floats a, Floats b) { return a < b ? a : b; };
    const Floats below_2 = Isa::fma(magnitudes, Isa::broadcast(2.0f), Isa::broadcast(kRounder));
    const Floats below_4 = magnitudes + (kRounder + 2);
    const Floats below_8 = Isa::fma(magnitudes, Isa::broadcast(0.5f), Isa::broadcast(kRounder + 4));
    return Words(lower(lower(below_2, below_4), lower(below_8, Isa::broadcast(kRounder + 7)))) & 7;
  }
};

}  // namespace fp4::cpu
