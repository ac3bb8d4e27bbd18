// Quantises a piece (32 consecutive elements) to the bytes that core/quantize.h defines.
#pragma once

#include "core/search.h"
#include "hip/common/pieces.h"

namespace fp4::hip {

#if defined(__gfx950__)

// Eight floats or bfloat16 values under an E8M0 scale.
template <class Values>
FP4_DEVICE uint32_t convert_word(Values values, uint32_t scale) {
  uint32_t codes = insert_codes<0>(0, values, scale);
  codes = insert_codes<1>(codes, values, scale);
  codes = insert_codes<2>(codes, values, scale);
  return insert_codes<3>(codes, values, scale);
}

// Quantises to MXFP4 by the default rule, without leaving bfloat16. It is only for use inside a
// GEMM: a NaN block may keep nonzero codes, and a block of subnormals may become zero.
FP4_DEVICE PackedPiece quantize_for_product(const Bfloat16Piece& x) {
  using Halves = uint16_t __attribute__((vector_size(16)));
  Halves largest = {};
#pragma unroll
  for (const Words& word : x.words) {
    const Halves magnitudes = Halves(word & 0x7FFF7FFF);
    largest = magnitudes > largest ? magnitudes : largest;
  }
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < kWordK; ++i) bits = std::max<uint32_t>(bits, largest[i]);

  // The "even" rule of `choose_scale`, on 16 bits and with no branch.
  const uint32_t exponent = std::max((bits + 0x20) >> 7, 2u) - 2;
  PackedPiece piece;
  piece.scales = bits < kInfinityBits >> 16 ? exponent : nan_scale(Format::mxfp4);
#pragma unroll
  for (int i = 0; i < kPieceWords; ++i) piece.codes[i] = convert_word(x.words[i], piece.scales);
  return piece;
}

#endif

template <Format kFormat>
FP4_DEVICE uint32_t encode_word(const float* values, uint8_t scale, float global_scale) {
#if defined(__gfx950__)
  // From this scale up a subnormal gives a zero code, whether or not the instruction flushes it.
  constexpr uint8_t kSmallest = 3;
  if (kFormat == Format::mxfp4 && global_scale == 1.0f && scale >= kSmallest &&
      scale != nan_scale(kFormat))
    return convert_word(values, scale);
#endif
  const BlockEncoder<kFormat> encode(scale, global_scale);
  uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < kWordK; ++i) codes |= encode(values[i]) << 4 * i;
  return codes;
}

// The search is a template argument because it takes many registers.
template <Format kFormat, bool kSearch = false>
FP4_DEVICE PackedPiece quantize_piece(const FloatPiece& x, Rule rule, float global_scale) {
  constexpr int kBlock = block_size(kFormat);
  PackedPiece piece = {};
#pragma unroll
  for (int first = 0; first < kPieceK; first += kBlock) {
    const float* block = x.values + first;
    uint32_t largest_bits = 0;
#pragma unroll
    for (int i = 0; i < kBlock; ++i)
      largest_bits = std::max(largest_bits, magnitude_bits(block[i]));
    uint8_t scale = choose_scale<kFormat>(rule, largest_bits, global_scale);
    if constexpr (kSearch) scale = search_scale<kFormat>(block, scale, global_scale);
    piece.scales |= scale << first / kBlock * 8;
#pragma unroll
    for (int i = 0; i < kBlock; i += kWordK)
      piece.codes[(first + i) / kWordK] = encode_word<kFormat>(block + i, scale, global_scale);
  }
  return piece;
}

}  // namespace fp4::hip
