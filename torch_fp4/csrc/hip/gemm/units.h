// One interface to the two MFMA instructions, here called units: the block-scaled one and the
// bfloat16 one. A step is 128 of k, and a `Piece` is the 32 consecutive elements that one lane
// supplies to it. A `Fragment` holds a wave's pieces in lane order, so that reading it from LDS
// causes no bank conflicts.
#pragma once

#include "hip/common/decode.h"
#include "hip/common/encode.h"

namespace fp4::hip {

struct ScaledUnit {
  static constexpr Unit kUnit = Unit::scaled;
  static constexpr Format kFormat = Format::mxfp4;
  using Piece = PackedPiece;

  struct Fragment {
    Words codes[kWaveSize];
    uint8_t scales[kWaveSize];

    FP4_DEVICE Piece get() const { return {codes[lane()], scales[lane()]}; }

    // Zeros replace all but the first `count` elements.
    FP4_DEVICE void put(const Piece& piece, int64_t count) {
      codes[lane()] = count > 0 ? piece.codes : Words{};
      scales[lane()] = piece.scales;
    }
  };

  FP4_DEVICE static Piece prepare(const PackedPiece& piece) { return piece; }

#if defined(__gfx950__)
  static constexpr bool kExists = true;

  FP4_DEVICE static Piece prepare(const Bfloat16Piece& piece) {
    return quantize_for_product(piece);
  }

  FP4_DEVICE static Floats multiply(const Piece& w, const Piece& x, Floats sums) {
    return mfma_scaled(w.codes, w.scales, x.codes, x.scales, sums);
  }
#else
  static constexpr bool kExists = false;
#endif
};

// A step is four MFMAs, one for each word of the pieces. That permutes k, but in the same way for
// both operands.
template <Format kWeightFormat>
struct Bf16Unit {
  static constexpr Unit kUnit = Unit::bf16;
  static constexpr Format kFormat = kWeightFormat;
  static constexpr bool kExists = true;
  using Piece = Bfloat16Piece;

  struct Fragment {
    Words words[kPieceWords][kWaveSize];

    FP4_DEVICE Piece get() const {
      return {{words[0][lane()], words[1][lane()], words[2][lane()], words[3][lane()]}};
    }

    FP4_DEVICE void put(const Piece& piece, int64_t count) {
#pragma unroll
      for (int i = 0; i < kPieceWords; ++i)
        words[i][lane()] = i * kWordK < count ? piece.words[i] : Words{};
    }
  };

  FP4_DEVICE static Piece prepare(const PackedPiece& piece) { return decode_piece<kFormat>(piece); }
  FP4_DEVICE static Piece prepare(const Bfloat16Piece& piece) { return piece; }

  FP4_DEVICE static Floats multiply(const Piece& w, const Piece& x, Floats sums) {
#pragma unroll
    for (int i = 0; i < kPieceWords; ++i) sums = mfma_bf16(w.words[i], x.words[i], sums);
    return sums;
  }
};

// Where a lane stands in a fragment.
FP4_DEVICE int lane_row() { return lane() % kGroupRows; }
FP4_DEVICE uint32_t lane_piece(uint32_t step) { return step * kStepPieces + lane() / kGroupRows; }

// The number of elements from the start of a piece to the end of its row. Past the end, loads of
// weights repeat earlier ones, so x must be zero there.
FP4_DEVICE int64_t elements_from(uint32_t piece, int64_t k) { return k - int64_t(piece) * kPieceK; }

}  // namespace fp4::hip
