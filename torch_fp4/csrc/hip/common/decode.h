// Converts FP4 codes and floats to bfloat16 with no loss. A code times its scale has at most six
// significant bits, so it fits in one bfloat16. Any other x is the sum of up to three bfloat16
// values, called its parts.
#pragma once

#include "hip/common/pieces.h"

namespace fp4::hip {

// Truncates two floats to bfloat16.
FP4_DEVICE uint32_t upper_halves(float first, float second) {
  return permute_bytes(bit_cast<uint32_t>(first), bit_cast<uint32_t>(second), 0x07060302);
}

// `decode_scale`, in a form that compiles to no branch.
template <Format kFormat>
FP4_DEVICE float scale_value(uint8_t scale) {
  if constexpr (kFormat == Format::nvfp4) return to_float<Dtype::e4m3>(scale);
  // Setting the top mantissa bit turns the lowest exponent into 2^-127, and the highest into NaN.
  return bit_cast<float>(uint32_t(scale) << 23 | (uint8_t(scale + 1) < 2) << 22);
}

#if defined(__gfx950__)

// Dequantises the words of one block.
template <Format kFormat>
class BlockDecoder {
 public:
  FP4_DEVICE explicit BlockDecoder(uint8_t scale) : scale_(scale) {}

  FP4_DEVICE Words operator()(uint32_t codes) const {
    // What the instruction makes of the NaN scale is not documented. One NaN marks the whole sum.
    const uint32_t nan = kFormat == Format::mxfp4 && scale_ == nan_scale(kFormat) ? kNanBits : 0;
    return Words{pair<0>(codes) | nan, pair<1>(codes), pair<2>(codes), pair<3>(codes)};
  }

 private:
  template <int kByte>
  FP4_DEVICE uint32_t pair(uint32_t codes) const {
    if constexpr (kFormat == Format::mxfp4) return codes_to_bfloat16s<kByte>(codes, scale_);
    // The instruction would take only the exponent of an E4M3 scale.
    const Floats2 values = codes_to_floats<kByte>(codes) * scale_value<kFormat>(scale_);
    return upper_halves(values[0], values[1]);
  }

  uint8_t scale_;
};

#else

// Dequantises the words of one block with a table of its eight scaled magnitudes. The low and high
// bytes are looked up separately.
template <Format kFormat>
class BlockDecoder {
 public:
  FP4_DEVICE explicit BlockDecoder(uint8_t scale) {
    const float factor = scale_value<kFormat>(scale);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto value = [&](int i) { return decode_e2m1(4 * half + i) * factor; };
      const uint32_t first = upper_halves(value(0), value(1));
      const uint32_t second = upper_halves(value(2), value(3));
      low_bytes_[half] = permute_bytes(first, second, 0x06040200);
      high_bytes_[half] = permute_bytes(first, second, 0x07050301);
    }
  }

  FP4_DEVICE Words operator()(uint32_t codes) const {
    const Words2 spread = interleave(codes, codes >> 4);
    const Words2 first = look_up(spread[0]), second = look_up(spread[1]);
    return Words{first[0], first[1], second[0], second[1]};
  }

 private:
  FP4_DEVICE static Words2 interleave(uint32_t even_bytes, uint32_t odd_bytes) {
    return Words2{permute_bytes(even_bytes, odd_bytes, 0x05010400),
                  permute_bytes(even_bytes, odd_bytes, 0x07030602)};
  }

  // The low nibble of each byte is a code.
  FP4_DEVICE Words2 look_up(uint32_t codes) const {
    const uint32_t magnitudes = codes & 0x07070707, signs = codes << 4 & 0x80808080;
    return interleave(permute_bytes(low_bytes_[0], low_bytes_[1], magnitudes),
                      permute_bytes(high_bytes_[0], high_bytes_[1], magnitudes) ^ signs);
  }

  uint32_t low_bytes_[2], high_bytes_[2];
};

#endif

template <Format kFormat>
FP4_DEVICE Bfloat16Piece decode_piece(const PackedPiece& piece) {
  Bfloat16Piece result;
#pragma unroll
  for (int word = 0; word < kPieceWords; ++word) {
    const int block = word * kWordK / block_size(kFormat);
    result.words[word] = BlockDecoder<kFormat>(piece.scales >> 8 * block)(piece.codes[word]);
  }
  return result;
}

// Part number `part` of each value: what remains after subtracting the earlier parts, truncated to
// bfloat16.
FP4_DEVICE Bfloat16Piece bfloat16_part(FloatPiece piece, int part) {
  for (int taken = 0; taken < part; ++taken) {
#pragma unroll
    for (float& value : piece.values)
      value -= bit_cast<float>(bit_cast<uint32_t>(value) & 0xFFFF0000);
  }
  Bfloat16Piece result;
#pragma unroll
  for (int i = 0; i < kPieceK; i += 2)
    result.words[i / kWordK][i % kWordK / 2] = upper_halves(piece.values[i], piece.values[i + 1]);
  return result;
}

}  // namespace fp4::hip
