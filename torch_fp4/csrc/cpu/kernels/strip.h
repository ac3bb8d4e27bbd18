// Decodes a strip: as many adjacent weight rows as a vector has lanes, one row to a lane.
//
// The rows are transposed while they are still packed, where one shuffle moves eight times as many
// weights as it would later. A decoded vector then holds one k of every row, so that x is used by
// broadcast in its natural order, a block's scales are one vector, and no sum crosses lanes.
//
// `Strip` reads whole groups of four blocks from whole strips. Whatever is less regular is first
// copied into that form, with zero padding, so that the loops above it have no edge cases.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/vector.h"

namespace fp4::cpu {

template <class Isa, Format kFormat>
class Strip {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kBlock = block_size(kFormat);
  static constexpr int kChunkBytes = 16;  // of codes, adjacent in both code layouts
  static constexpr int kGroupBlocks = 4;  // whose scales are adjacent, except in aiter's layout
  static constexpr int kGroupElements = kGroupBlocks * kBlock;
  static_assert(kSpanElements % kGroupElements == 0 && kTileColumnMultiple % kLanes == 0);

 public:
  FP4_INLINE Strip(const Product& product, int64_t slice, int64_t first_row)
      : w_(product.w),
        k_(product.k),
        rows_(at_most(kLanes, product.n - first_row)),
        codes_{w_.row(slice, first_row), code_row_offset(w_.layout, 1, w_.row_stride),
               code_column_offset(w_.layout, kChunkBytes)},
        scales_{w_.scales.row(slice, first_row),
                scale_row_offset(w_.scales.layout, 1, w_.scales.row_stride),
                scale_column_offset(w_.scales.layout, kGroupBlocks)} {}

  // How many elements `decode_span` visits.
  static FP4_INLINE int padded_span_elements(int64_t k, int64_t k_begin) {
    return round_up(at_most(kSpanElements, k - k_begin), kGroupElements);
  }

  // For every 16 elements of the span, calls `on_begin(scales)`, then `on_codes(k, values)` with
  // the unscaled values at each k, counted from `k_begin`, then `on_end(scales)`.
  template <class Visitor>
  FP4_INLINE void decode_span(int64_t k_begin, Visitor& visitor) {
    const int count = at_most(kSpanElements, k_ - k_begin);
    Rows codes = codes_, scales = scales_;
    codes.data += code_column_offset(w_.layout, k_begin / 2);
    scales.data += scale_column_offset(w_.scales.layout, k_begin / kBlock);
    prefetch(codes);
    const bool ragged = rows_ < kLanes || count % kGroupElements != 0;
    if (ragged) codes = stage_codes(codes, count / 2);
    if (ragged || w_.scales.layout == ScaleLayout::aiter)
      scales = stage_scales(scales, count / kBlock);

    for (int k = 0; k < count; scales.data += scales.step) {
      Words scale_bytes = Isa::load_words(scales.data, scales.stride);
      for (int chunk = 0; chunk < kGroupElements / 32; ++chunk, codes.data += codes.step) {
        Words octets[4];
        transpose_chunk(codes, octets);
        FP4_UNROLL
        for (int block = 0; block < 32 / kBlock; ++block, scale_bytes >>= 8) {
          const Floats block_scales = decode_scales(scale_bytes);
          visitor.begin_block(block_scales);
          FP4_UNROLL
          for (int octet = 0; octet < kBlock / 8; ++octet, k += 8)
            decode_octet(octets[block * kBlock / 8 + octet], k, visitor);
          visitor.end_block(block_scales);
        }
      }
    }
  }

 private:
  struct Rows {
    const uint8_t* data;
    int64_t stride;  // to the next row
    int64_t step;    // to the next chunk of codes or group of scales
  };

  FP4_INLINE void prefetch(const Rows& codes) const {
    FP4_UNROLL
    for (int row = 0; row < kLanes; ++row) {
      const uintptr_t next = uintptr_t(codes.data) + (kLanes + row) * codes.stride;
      __builtin_prefetch(reinterpret_cast<const void*>(next));
      __builtin_prefetch(reinterpret_cast<const void*>(next + 64));
    }
  }

  // Leaves eight k of all rows in each vector. Every segment holds four rows, as two-byte pieces:
  // the first four k of each row, then the second four.
  static FP4_INLINE void transpose_chunk(const Rows& codes, Words (&octets)[4]) {
    Words rows[4];
    FP4_UNROLL
    for (int row = 0; row < 4; ++row)
      rows[row] = Isa::load_segments(codes.data + row * codes.stride, 4 * codes.stride);
    const auto rows01 = Isa::template interleave<16>(rows[0], rows[1]);
    const auto rows23 = Isa::template interleave<16>(rows[2], rows[3]);
    const auto front = Isa::template interleave<32>(rows01.low, rows23.low);
    const auto back = Isa::template interleave<32>(rows01.high, rows23.high);
    octets[0] = front.low, octets[1] = front.high, octets[2] = back.low, octets[3] = back.high;
  }

  // Every code is exact in bfloat16, which is the upper half of a float32. Joining the two bytes
  // of each value also spreads the pieces of `transpose_chunk` to one row per lane.
  template <class Visitor>
  static FP4_INLINE void decode_octet(Words octet, int k, Visitor& visitor) {
    FP4_UNROLL
    for (int nibble = 0; nibble < 2; ++nibble) {
      const auto bytes = Isa::e2m1_to_bfloat16(octet >> 4 * nibble & 0x0F0F0F0F);
      const auto pairs = Isa::template interleave<8>(bytes.low, bytes.high);
      visitor.visit(k, nibble, Floats(pairs.low << 16));
      visitor.visit(k, nibble + 2, Floats(pairs.low & 0xFFFF0000));
      visitor.visit(k, nibble + 4, Floats(pairs.high << 16));
      visitor.visit(k, nibble + 6, Floats(pairs.high & 0xFFFF0000));
    }
  }

  // Decodes the lowest byte of each lane. A comparison gives all ones, which is a NaN.
  static FP4_INLINE Floats decode_scales(Words bytes) {
    if constexpr (kFormat == Format::nvfp4) {
      const Words magnitude = bytes << 20 & 0x7F << 20;
      const Floats normal = Floats(magnitude + (120 << 23));
      // The second form is the value of a subnormal, and is the smaller one only for those.
      const Floats value = Isa::min(normal, normal + normal - 0x1p-6f);
      return Floats(Words(value) | Words(magnitude == 0x7F << 20) | (bytes << 24 & kSignBit));
    } else {
      // Byte 0 counts as zero, which the range promise allows: subnormals are slow on many CPUs.
      const Words exponent = bytes << 23 & kInfinityBits;
      return Floats(exponent | Words(exponent == kInfinityBits));
    }
  }

  Rows stage_codes(Rows codes, int bytes) {
    memset(staged_codes_, 0, sizeof(staged_codes_));
    for (int row = 0; row < rows_; ++row)
      for (int byte = 0; byte < bytes; byte += 8)
        memcpy(&staged_codes_[row][byte],
               codes.data + row * codes.stride + code_column_offset(w_.layout, byte), 8);
    return {staged_codes_[0], sizeof(staged_codes_[0]), kChunkBytes};
  }

  Rows stage_scales(Rows scales, int blocks) {
    memset(staged_scales_, 0, sizeof(staged_scales_));
    for (int block = 0; block < blocks; ++block) {
      const uint8_t* column = scales.data + scale_column_offset(w_.scales.layout, block);
      for (int row = 0; row < rows_; ++row)
        staged_scales_[row][block] = column[row * scales.stride];
    }
    return {staged_scales_[0], sizeof(staged_scales_[0]), kGroupBlocks};
  }

  const Operand& w_;
  const int64_t k_;
  const int rows_;
  const Rows codes_, scales_;
  uint8_t staged_codes_[kLanes][kSpanElements / 2];
  uint8_t staged_scales_[kLanes][kSpanElements / kBlock];
};

}  // namespace fp4::cpu
