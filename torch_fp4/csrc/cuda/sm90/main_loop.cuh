// What a consumer warpgroup does: it decodes 64 weight rows in registers, stage by stage, and
// multiplies them with all the tile's tokens.
#pragma once

#include "core/problem.h"
#include "cuda/common/decode.cuh"
#include "cuda/sm90/ring.cuh"
#include "cuda/sm90/wgmma.cuh"

#ifndef DRAIN
#define DRAIN 0
#endif
namespace fp4::cuda::sm90 {

// What one block does for one tile.
struct Work {
  int slice, first_row, first_token, first_stage, end_stage;
};

// The scales of a lane's two rows; lane t of a quad has those of piece t in each stage. They
// bypass the ring, whose copies would need 16-byte aligned rows, and are loaded one stage ahead.
template <Format kFormat, class S>
class ScaleStream {
 public:
  // Only prefetches, so it may run before the previous kernel is done.
  FP4_DEVICE ScaleStream(const Product& p, const Work& work)
      : one_stage_(column_offset(p, 4)),
        two_stages_(column_offset(p, 8)),
        end_stage_(min(work.end_stage, int(p.k / kPiece + 3 - threadIdx.x % 4) / 4)) {
    // A row has 32 scales to a sector; in the tiled layouts rows share sectors with few columns.
    const int step = p.w.scales.layout == ScaleLayout::row ? 32 / kScalesPerPiece<kFormat> : 4;
    const int end = min(4 * work.end_stage, int(p.k / kPiece));
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int index = min(work.first_row + S::own_row() + row, int(p.n) - 1);
      const uint8_t* start = p.w.scales.row(work.slice, index);
      rows_[row] = materialize(start + column_offset(p, threadIdx.x % 4));
#pragma unroll 1
      for (int piece = 4 * work.first_stage + (4 * S::team() + threadIdx.x % 4) * step; piece < end;
           piece += 4 * S::kTeams * step)
        prefetch_to_l2(start + column_offset(p, piece));
    }
  }

  // Past the end of k the scales read as zeros, never as padding.
  FP4_DEVICE void request(int stage) {
    const uint32_t offset = uint32_t(stage) / 2 * two_stages_ + (stage & 1) * one_stage_;
#pragma unroll
    for (int row = 0; row < 2; ++row)
      bytes[row] = load_or_zero<kScalesPerPiece<kFormat>>(stage < end_stage_, rows_[row] + offset);
  }

  uint32_t bytes[2];

 private:
  static FP4_DEVICE uint32_t column_offset(const Product& p, int piece) {
    return scale_column_offset(p.w.scales.layout, piece * kScalesPerPiece<kFormat>);
  }

  uint32_t one_stage_, two_stages_;
  int end_stage_;
  const uint8_t* rows_[2];
};

// Multiplies this team's stages from `first` to before `end`, whose first scales are requested.
// `make_decoder(scale bytes)` gives an object whose call `(stage, step, a)` fills the fragments
// of kBatch steps. With kOverwrite the sums start afresh.
template <Tokens kType, int kBatch, bool kOverwrite, class S, class Scales, class MakeDecoder>
FP4_DEVICE void multiply_stages(RingReader<S>& ring, Scales& scales, int first, int end,
                                MakeDecoder make_decoder, float (&sums)[S::kTokens / 8][4]) {
  constexpr int kSteps = 4 * S::kTokenBoxes;
  constexpr bool kDrain = DRAIN && S::kGroups == 4;
  uint32_t ticket = 0;
#pragma unroll 1
  for (int i = first; i < end; i += S::kTeams) {
    auto decode = make_decoder(scales.bytes);
    scales.request(i + S::kTeams);
    const uint32_t previous = ticket, stage = ring.acquire(ticket);
    // One batch is decoded while the one before it multiplies.
#pragma unroll
    for (int step = 0; step < kSteps; step += kBatch) {
      uint32_t a[kBatch][4];
      decode(stage, step, a);
      begin_wgmmas();
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const uint32_t offset = (step + j) / 4 * S::kTokenBoxSize + (step + j) % 4 * 32;
        wgmma<kType>(sums, a[j], describe_tokens(stage, offset), !kOverwrite || step + j > 0 || i > first);
      }
      commit_wgmmas();
      if (kDrain && step + kBatch == kSteps) {
        wait_for_wgmmas<0>();
        ring.release(ticket);
      } else {
        wait_for_wgmmas<1>();
        if (!kDrain && step == 0) ring.release(previous, i > first);
      }
    }
  }
  wait_for_wgmmas<0>();
  pin(sums);
  if (!kDrain) ring.release(ticket, first < end);
}

// Both bfloat16 kernels; they differ in their decoder.
template <Format kFormat, class TileShape, template <Format, class> class Decoder>
class Bfloat16Math {
 public:
  using S = TileShape;
  using Scales = ScaleStream<kFormat, S>;
  struct Arguments {};
  static constexpr float kCorrection = kSumCorrection<kFormat>;

  static FP4_DEVICE void accumulate(const Product&, const Arguments&, const Work& work,
                                    RingReader<S>& ring, Scales& scales, float (&sums)[S::kTokens / 8][4]) {
    constexpr int kBatch = S::kConsumerRegisters - S::kTokens / 2 >= 80 ? 4 : 2;
    multiply_stages<Tokens::bfloat16, kBatch, false>(
        ring, scales, work.first_stage + S::team(), work.end_stage,
        [](const uint32_t(&bytes)[2]) { return Decoder<kFormat, S>(bytes); }, sums);
  }
};

// The scales of one piece of two rows, as pairs to multiply with.
template <Format kFormat>
struct PieceScales {
  // MXFP4 has one scale for each row, so both rows fit in a pair.
  static constexpr int kPairs = kScalesPerPiece<kFormat>;
  Pair pairs[kPairs];

  FP4_DEVICE explicit PieceScales(const uint32_t (&bytes)[2]) {
    if constexpr (kPairs == 1) {
      pairs[0] = decode_scales<kFormat>(bytes[0] + (bytes[1] << 8));
    } else {
      pairs[0] = decode_scales<kFormat>(bytes[0]), pairs[1] = decode_scales<kFormat>(bytes[1]);
    }
  }

  FP4_DEVICE Pair of_word(int row, int word) const {
    return kPairs == 1 ? broadcast_half(pairs[0], row) : broadcast_half(pairs[row % kPairs], word / 2);
  }
};

}  // namespace fp4::cuda::sm90
