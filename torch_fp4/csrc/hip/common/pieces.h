// Loads a piece (32 consecutive elements) of a row. Addresses past the row's end are clamped, so
// they repeat its last elements. That needs no branch, reads no padding, and keeps a NaN within its
// own row.
#pragma once

#include <type_traits>

#include "hip/common/wave.h"

namespace fp4::hip {

// The elements in one 32-bit word of codes. As bfloat16 they take four words.
constexpr int kWordK = 8;
constexpr int kPieceWords = kPieceK / kWordK;

struct PackedPiece {
  Words codes;
  uint32_t scales;  // one byte for MXFP4, two for NVFP4
};

struct Bfloat16Piece {
  Words words[kPieceWords];
};

struct FloatPiece {
  float values[kPieceK];
};

FP4_DEVICE uint32_t clamp_piece(uint32_t piece, int64_t k) {
  const uint32_t last = (k - 1) / kPieceK;
  return piece < last ? piece : last;
}

// An NVFP4 row may end in the middle of a piece.
FP4_DEVICE bool has_second_half(uint32_t piece, int64_t k) { return piece < uint32_t(k / kPieceK); }

// A row of whole pieces: one load brings the codes, and one the scales.
template <Format kFormat>
class PackedRow {
 public:
  using Piece = PackedPiece;

  PackedRow() = default;
  FP4_DEVICE PackedRow(const Operand& operand, int64_t slice, int64_t row)
      : codes_(operand.row(slice, row)),
        scales_(operand.scales.row(slice, row)),
        piece_stride_(code_column_offset(operand.layout, kPieceK / 2)),
        scale_strides_{uint32_t(scale_column_offset(operand.scales.layout, 1)),
                       uint32_t(scale_column_offset(operand.scales.layout, 4)),
                       uint32_t(scale_column_offset(operand.scales.layout, 8))} {}

  FP4_DEVICE Piece operator()(uint32_t piece, int64_t k) const {
    // A piece's two scales are neighbours in both of NVFP4's layouts.
    using Scales = std::conditional_t<kFormat == Format::nvfp4, uint16_t, uint8_t>;
    piece = clamp_piece(piece, k);
    return {load<Words>(codes(piece)), load<Scales>(scales(piece))};
  }

 protected:
  FP4_DEVICE const uint8_t* codes(uint32_t piece) const {
    return codes_ + uint64_t(piece) * piece_stride_;
  }

  FP4_DEVICE const uint8_t* scales(uint32_t piece) const {
    const uint32_t block = piece * (kPieceK / block_size(kFormat));
    return scales_ + uint64_t(block / 8) * scale_strides_[2] +
           (block / 4 % 2 * scale_strides_[1] + block % 4 * scale_strides_[0]);
  }

 private:
  const uint8_t *codes_, *scales_;
  uint32_t piece_stride_;
  uint32_t scale_strides_[3];  // over 1, 4 and 8 blocks: every layout, and no branch on it
};

// An NVFP4 row of any length, at twice the loads.
class HalvedRow : public PackedRow<Format::nvfp4> {
 public:
  // The halves stay apart until they are used, since joining them has to wait for the loads.
  struct Piece {
    Words2 low, high;
    uint32_t low_scale, high_scale;

    FP4_DEVICE operator PackedPiece() const {
      return {Words{low[0], low[1], high[0], high[1]}, low_scale | high_scale << 8};
    }
  };

  using PackedRow::PackedRow;

  FP4_DEVICE Piece operator()(uint32_t piece, int64_t k) const {
    piece = clamp_piece(piece, k);
    const int second = has_second_half(piece, k);
    return {load<Words2>(codes(piece)), load<Words2>(codes(piece) + second * sizeof(Words2)),
            scales(piece)[0], scales(piece)[second]};
  }
};

template <Format kFormat>
using AnyPackedRow = std::conditional_t<kFormat == Format::nvfp4, HalvedRow, PackedRow<kFormat>>;

// Fills `words` with the bytes of a piece; their number gives the element's size.
template <int kCount>
FP4_DEVICE void load_piece(const uint8_t* row, uint32_t piece, int64_t k, Words (&words)[kCount]) {
  piece = clamp_piece(piece, k);
  const uint8_t* first = row + uint64_t(piece) * sizeof(words);
  const uint8_t* second = first + (has_second_half(piece, k) ? sizeof(words) / 2 : 0);
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) {
    words[i] = load<Words>(first + i * sizeof(Words));
    words[i + kCount / 2] = load<Words>(second + i * sizeof(Words));
  }
}

class Bfloat16Row {
 public:
  using Piece = Bfloat16Piece;

  Bfloat16Row() = default;
  FP4_DEVICE Bfloat16Row(const Operand& operand, int64_t slice, int64_t row)
      : data_(operand.row(slice, row)) {}

  FP4_DEVICE Bfloat16Piece operator()(uint32_t piece, int64_t k) const {
    Bfloat16Piece result;
    load_piece(data_, piece, k, result.words);
    return result;
  }

 private:
  const uint8_t* data_;
};

// `bits` holds one element in its low end.
template <Dtype kDtype>
FP4_DEVICE float to_float(uint32_t bits) {
  if constexpr (kDtype == Dtype::bfloat16) return bit_cast<float>(bits << 16);
  if constexpr (kDtype == Dtype::float16) return bit_cast<_Float16>(uint16_t(bits));
  if constexpr (kDtype == Dtype::e4m3) {
    // By way of float16, subnormals too. gfx942's FP8 instructions read another encoding.
    const uint32_t magnitude = bits & 0x7F, nan = magnitude == 0x7F ? 0x7E00 : 0;
    return to_float<Dtype::float16>((bits & 0x80) << 8 | magnitude << 7 | nan) * 0x1p8f;
  }
  return bit_cast<float>(bits);
}

template <Dtype kDtype>
FP4_DEVICE FloatPiece load_floats(const uint8_t* row, uint32_t piece, int64_t k) {
  constexpr int kBits = bits_per_element(kDtype);
  Words words[kPieceK * kBits / 128];
  load_piece(row, piece, k, words);
  FloatPiece result;
#pragma unroll
  for (int i = 0; i < kPieceK; ++i) {
    const int bit = i * kBits;
    result.values[i] = to_float<kDtype>(words[bit / 128][bit / 32 % 4] >> bit % 32);
  }
  return result;
}

// From bfloat16, float16 or float32.
FP4_DEVICE FloatPiece load_floats(Dtype dtype, const uint8_t* row, uint32_t piece, int64_t k) {
  if (dtype == Dtype::bfloat16) return load_floats<Dtype::bfloat16>(row, piece, k);
  if (dtype == Dtype::float16) return load_floats<Dtype::float16>(row, piece, k);
  return load_floats<Dtype::float32>(row, piece, k);
}

}  // namespace fp4::hip
