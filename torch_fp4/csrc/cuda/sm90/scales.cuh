// Loads the weight's block scales for the consumer warpgroups. TMA would need rows that are 16-byte
// aligned, so the scales bypass shared memory. They come by plain loads, one pipeline stage ahead.
#pragma once

#include "core/problem.h"
#include "cuda/common/decode.cuh"
#include "cuda/sm90/schedule.cuh"

namespace fp4::cuda::sm90 {

// Describes any scale layout by a few byte offsets, so that the kernel does not branch on it.
struct ScaleSteps {
  int64_t next_row;  // from an even row
  uint32_t one_piece, two_pieces, one_stage, two_stages;
  uint32_t sector_mask;  // the stages with none of these bits begin a new sector

  explicit ScaleSteps(const Product& p) {
    const ScaleLayout layout = p.w.scales.layout;
    const auto pieces = [&](int count) {
      return scale_column_offset(layout, count * kPiece / block_size(p.format));
    };
    next_row = scale_row_offset(layout, p.stored_row(1), p.w.scales.row_stride);
    one_piece = pieces(1), two_pieces = pieces(2), one_stage = pieces(4), two_stages = pieces(8);
    sector_mask = layout == ScaleLayout::row ? 32 / one_stage - 1 : 0;
  }
};

// The scales of a lane's two rows. Lane t of a quad has those of piece t in each stage.
template <Format kFormat, class S>
class ScaleStream {
 public:
  // Only prefetches, so it may run before the previous kernel is done.
  FP4_DEVICE ScaleStream(const Product& p, const ScaleSteps& steps, const Work& work,
                         bool has_scales = true)
      : steps_(&steps),
        end_stage_(min(has_scales ? work.end_stage : 0,
                       int((uint32_t(p.k) / kPiece + 3 - threadIdx.x % 4) / 4))) {
    const uint32_t last = p.n - 1, row = min(work.first_row + S::own_row(), last & ~1);
    const int first = work.first_stage + S::team();
    rows_[0] = p.w.scales.row(work.slice(), p.stored_row(row)) + threadIdx.x % 2 * steps.one_piece +
               threadIdx.x / 2 % 2 * steps.two_pieces + distance(0, first);
    rows_[1] = rows_[0] + (row < last ? steps.next_row : 0);
    if (S::team() != 0) return;
#pragma unroll 1
    for (int ahead = 0; ahead <= kPrefetchStages; ahead += steps.sector_mask + 1)
      prefetch(first, ahead);
  }

  // To be called for each of the team's stages in turn. Past the end of k, where the codes are
  // zeros, it keeps the last scales, because the padding may hold NaN.
  FP4_DEVICE void request(int stage) {
#pragma unroll
    for (int row = 0; row < 2; ++row)
      load_if<kScalesPerPiece<kFormat>>(stage < end_stage_, rows_[row], bytes[row]);
    if ((stage & steps_->sector_mask) == 0) prefetch(stage, kPrefetchStages);
    const uint32_t step = distance(stage, S::kTeams);
    rows_[0] += step, rows_[1] += step;
  }

  uint32_t bytes[2] = {};

 private:
  static constexpr int kPrefetchStages = 8;

  FP4_DEVICE uint32_t distance(uint32_t from, uint32_t stages) const {
    const uint32_t odd_step = from % 2 ? steps_->two_stages - steps_->one_stage : steps_->one_stage;
    return stages / 2 * steps_->two_stages + stages % 2 * odd_step;
  }

  // Neighbouring lanes read the same sectors, so each can fetch them for one of the rows.
  FP4_DEVICE void prefetch(int stage, int ahead) const {
    prefetch_to_l2_if(stage + ahead < end_stage_,
                      (threadIdx.x % 2 ? rows_[1] : rows_[0]) + distance(stage, ahead));
  }

  const ScaleSteps* steps_;
  int end_stage_;
  const uint8_t* rows_[2];
};

// The scales of one piece of two rows, as pairs to multiply with.
template <Format kFormat, Dtype kType>
struct PieceScales {
  // MXFP4 has one scale for each row, so both rows fit in a pair.
  static constexpr int kPairs = kScalesPerPiece<kFormat>;
  Pair pairs[kPairs];

  PieceScales() = default;
  FP4_DEVICE explicit PieceScales(const uint32_t (&bytes)[2]) {
    if constexpr (kPairs == 1) {
      pairs[0] = decode_scales<kFormat>(bytes[0] + (bytes[1] << 8));
    } else {
      pairs[0] = decode_weight_scales<kFormat, kType>(bytes[0]);
      pairs[1] = decode_weight_scales<kFormat, kType>(bytes[1]);
    }
  }

  FP4_DEVICE Pair of_word(int row, int word) const {
    return kPairs == 1 ? broadcast_half(pairs[0], row)
                       : broadcast_half(pairs[row % kPairs], word / 2);
  }
};

}  // namespace fp4::cuda::sm90
