// Writes an MXFP4 token, packed or still to be quantised, as E5M2 with no loss.
#pragma once

#include "cuda/sm90/fp8_pass/parameters.cuh"

namespace fp4::cuda::sm90::fp8_pass {

// The scale byte of a token's largest block.
template <Dtype kDtype>
FP4_DEVICE uint32_t top_of_token(const Product& p, const TokenPlace& place, float global_scale) {
  if constexpr (kDtype == Dtype::e2m1) {
    return largest_in_token(largest_scale(p.x.scales.row(place.slice, place.token),
                                          p.x.scales.layout, p.k / kPiece, threadIdx.x,
                                          kMxfp4Threads));
  } else {
    const uint8_t* row = p.x.row(place.slice, place.token);
    uint32_t largest = 0;
#pragma unroll 2
    for (int k = threadIdx.x * kPiece; k < p.k; k += kMxfp4Threads * kPiece)
      largest = max(largest, FloatPiece<kDtype>(row, k, p.k).largest_bits());
    return choose_scale<kMxfp4>(default_rule(kMxfp4), largest_in_token(largest), global_scale);
  }
}

// Times 2^-112, a bfloat16 has the bits of an E5M2 at the bottom of its exponent.
FP4_DEVICE void round_to_e5m2(const FloatPiece<Dtype::bfloat16>& x, uint32_t top,
                              uint32_t (&fours)[kPiece / 4]) {
  using Tables = RowTables<kMxfp4>;
  // Scaled first, a block of any size can be rounded.
  const uint32_t scale = Mxfp4Rounder(largest_pair<kPiece / 2>(x.words)).scale(),
                 drop = top - scale;
  const Pair factor =
      drop > Tables::kLargestDrop ? 0 : power_of_two_pair(Tables::kTopLog2 - 112 - int(drop));
  const Mxfp4Rounder round(power_of_two_pair(2));
  const auto upper_bytes = [&](Pair pair) {
    const Pair codes = round(multiply_pairs(pair, power_of_two_pair(127 - scale)));
    return select_bits(kPairSigns, pair, multiply_pairs(codes, factor) << 3);
  };
#pragma unroll
  for (int i = 0; i < kPiece / 4; ++i)
    fours[i] = permute_bytes(upper_bytes(x.words[2 * i]), upper_bytes(x.words[2 * i + 1]), 0x7531);
}

// A lane takes whole blocks, as it needs their scales.
template <Dtype kDtype, bool kRounded>
FP4_DEVICE void widen_mxfp4_token(const Parameters& in, const TokenPlace& place) {
  const Product& p = in.p;
  const float global_scale = p.x.global_scale.at(place.slice, place.token);
  const uint32_t top = top_of_token<kDtype>(p, place, global_scale);
  if (threadIdx.x == 0) in.x_factors[place.to] = RowTables<kMxfp4>::factor(top) * global_scale;
  const PackedRow row(p.x, place.slice, place.token);
  for (int k = threadIdx.x * kPiece; k < in.padded_k; k += kMxfp4Threads * kPiece) {
    uint32_t fours[kPiece / 4];
    if constexpr (kRounded) {
      round_to_e5m2(FloatPiece<kDtype>(row.codes, k, p.k), top, fours);
    } else {
      PackedPiece piece;
      if constexpr (kDtype == Dtype::e2m1) {
        piece = load_packed_piece(row, PieceOffsets<kMxfp4>(p.x, k, p.k));
      } else {
        piece = quantize_piece<kMxfp4>(FloatPiece<kDtype>(row.codes, k, p.k), default_rule(kMxfp4),
                                       global_scale);
      }
      const BlockTable table = RowTables<kMxfp4>::table(top - piece.scales);
#pragma unroll
      for (int word = 0; word < 4; ++word)
        table.unpack(piece.words[word], fours[2 * word], fours[2 * word + 1]);
    }
    store_interleaved<kMxfp4Threads>(fours,
                                     in.x + int64_t(place.to) * in.padded_k + (k & -kWgmmaStageK));
  }
}

}  // namespace fp4::cuda::sm90::fp8_pass
