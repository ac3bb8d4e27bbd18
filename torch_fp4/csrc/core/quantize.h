// The definition of quantisation, shared by every back end so that all give the same bytes.
// It relies on IEEE float32 arithmetic: never compile it with fast-math flags.
#pragma once

#include "core/formats.h"

namespace fp4 {

// How a block's scale follows from its largest magnitude. `max` is NVFP4's and the next three are
// MXFP4's. `search` serves both: it starts from the default rule's scale and goes on in search.h.
enum class Rule : uint8_t { max, even, floor, rceil, search };

FP4_INLINE constexpr Rule default_rule(Format format) {
  return format == Format::nvfp4 ? Rule::max : Rule::even;
}

// As integers these order like the magnitudes, with Inf and NaN above all finite values.
FP4_INLINE uint32_t magnitude_bits(float value) { return bit_cast<uint32_t>(value) & ~kSignBit; }

// Rounds to nearest even and saturates at 6. The argument is not negative; NaN saturates.
// The code is the lowest of three lines, one per binade; adding 2^23 rounds each to an integer.
FP4_INLINE uint32_t encode_e2m1_magnitude(float magnitude) {
  constexpr float kRounder = 0x1p23f;
  const auto lower = [](uint32_t a, uint32_t b) { return a < b ? a : b; };
  const uint32_t below_2 = bit_cast<uint32_t>(magnitude * 2.0f + kRounder);
  const uint32_t below_4 = bit_cast<uint32_t>(magnitude + (kRounder + 2));
  const uint32_t below_8 = bit_cast<uint32_t>(magnitude * 0.5f + (kRounder + 4));
  return lower(lower(below_2, below_4), lower(below_8, bit_cast<uint32_t>(kRounder + 7))) & 7;
}

// Rounds to nearest even. The argument lies in [0, 448].
FP4_INLINE uint8_t encode_e4m3_magnitude(float magnitude) {
  const uint32_t binade =
      bit_cast<uint32_t>(magnitude > 0x1p-6f ? magnitude : 0x1p-6f) & kInfinityBits;
  const uint32_t steps = bit_cast<uint32_t>(magnitude + bit_cast<float>(binade + (20u << 23))) & 31;
  return uint8_t(steps + (binade >> 20) - 8 * 121);
}

FP4_INLINE constexpr uint8_t nan_scale(Format format) {
  return format == Format::nvfp4 ? 0x7F : 0xFF;
}

// The scale byte of a block whose largest `magnitude_bits` is `largest_bits`.
template <Format kFormat>
FP4_INLINE uint8_t choose_scale(Rule rule, uint32_t largest_bits, float global_scale) {
  const float largest = bit_cast<float>(largest_bits);
  const float global_magnitude = bit_cast<float>(magnitude_bits(global_scale));
  if (largest_bits >= kInfinityBits || global_scale != global_scale) return nan_scale(kFormat);
  if constexpr (kFormat == Format::nvfp4) {
    const float wanted = largest_bits ? largest / (6.0f * global_magnitude) : 0.0f;
    if (wanted == 0.0f) return 0x38;  // 1.0, as ModelOpt writes for a zero block
    return encode_e4m3_magnitude(wanted < 0x1p-9f ? 0x1p-9f : wanted < 448.0f ? wanted : 448.0f);
  } else {
    if (largest_bits == 0) return 0;
    const float scaled = largest / global_magnitude;
    const uint32_t bits = bit_cast<uint32_t>(scaled);
    if (bits >= kInfinityBits) return nan_scale(kFormat);
    if (rule == Rule::rceil) return uint8_t((bit_cast<uint32_t>(scaled / 6.0f) + 0x7FFFFF) >> 23);
    const uint32_t exponent = (rule == Rule::floor ? bits : bits + 0x200000) >> 23;
    return uint8_t(exponent > 2 ? exponent - 2 : 0);
  }
}

// Turns the elements of one block into codes, given the block's scale byte.
template <Format kFormat>
class BlockEncoder {
 public:
  FP4_INLINE BlockEncoder(uint8_t scale, float global_scale)
      : divisor_(decode_scale(kFormat, scale) * global_scale),
        flip_(bit_cast<uint32_t>(global_scale) & kSignBit),
        keep_(scale == nan_scale(kFormat) ? 0 : 15) {}

  FP4_INLINE uint32_t operator()(float value) const {
    // A zero global scale would give 0 / 0.
    const uint32_t quotient = value == 0.0f ? 0 : magnitude_bits(value / divisor_);
    const uint32_t sign = (bit_cast<uint32_t>(value) ^ flip_) >> 28 & 8;
    return (encode_e2m1_magnitude(bit_cast<float>(quotient)) | sign) & keep_;
  }

 private:
  float divisor_;
  uint32_t flip_;
  uint32_t keep_;
};

}  // namespace fp4
