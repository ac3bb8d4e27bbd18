// The two ways to load a pipeline stage of x into LDS: converting it in registers, or copying what
// the staging pass has prepared. `start` issues the loads. `finish` is called after the previous
// stage's MFMAs, and returns once this wave's share is in LDS.
#pragma once

#include <type_traits>

#include "hip/gemm/job.h"
#include "hip/gemm/units.h"

namespace fp4::hip {

template <class MatrixUnit, Tile kTile>
struct Stage {
  typename MatrixUnit::Fragment fragments[kTile.steps][kTile.token_groups()];
};

// Each wave converts one step of the stage, for all four to use.
template <class MatrixUnit, Tile kTile, class Row>
class ConvertingFeed {
  static_assert(kTile.steps == kBlockWaves);
  static constexpr int kGroups = kTile.token_groups();

 public:
  FP4_DEVICE ConvertingFeed(const Job& job, const Place& place) : k_(job.product.k) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int64_t token = place.tokens.at(group * kGroupRows + lane_row());
      rows_[group] = Row(job.product.x, place.x_slice, token);
    }
  }

  FP4_DEVICE void start(uint32_t stage, Stage<MatrixUnit, kTile>*) {
    piece_ = lane_piece(stage * kTile.steps + wave());
#pragma unroll
    for (int group = 0; group < kGroups; ++group) loaded_[group] = rows_[group](piece_, k_);
  }

  FP4_DEVICE void finish(Stage<MatrixUnit, kTile>* to) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      to->fragments[wave()][group].put(MatrixUnit::prepare(loaded_[group]),
                                       elements_from(piece_, k_));
  }

 private:
  int64_t k_;
  uint32_t piece_;
  Row rows_[kGroups];
  typename Row::Piece loaded_[kGroups];
};

// The staging pass has laid x out as [slice][token tile][stage], byte for byte as LDS holds it.
template <class MatrixUnit, Tile kTile>
class CopyingFeed {
  using Image = Stage<MatrixUnit, kTile>;
  static constexpr int kBytes = sizeof(Image);

 public:
  FP4_DEVICE CopyingFeed(const Job& job, const Place& place)
      : stages_(static_cast<const Image*>(job.staged_x) +
                (int64_t(place.x_slice) * job.token_tiles + place.token_tile) * job.stages) {}

  FP4_DEVICE void start(uint32_t stage, Image* to) const {
    constexpr int kShare = round_up(kBytes / kBlockWaves, kWaveCopyBytes);
    // The last wave's share may overlap the one before, so that it needs no lane mask.
    const int first = std::min(wave() * kShare, kBytes - kShare);
    const char* source = reinterpret_cast<const char*>(stages_ + stage) + first;
    char* target = reinterpret_cast<char*>(to) + first;
#pragma unroll 8  // all of them on gfx950; gfx942's 32 would spill scalar registers
    for (int i = 0; i < kShare; i += kWaveCopyBytes) start_copy(source + i, target + i);
  }

  FP4_DEVICE void finish(Image*) const { wait_for_copies(); }

 private:
  const Image* stages_;
};

template <class MatrixUnit, Tile kTile, Feed kFeed>
using FeedOf = std::conditional_t<
    kFeed == Feed::staged, CopyingFeed<MatrixUnit, kTile>,
    ConvertingFeed<
        MatrixUnit, kTile,
        std::conditional_t<kFeed == Feed::packed, PackedRow<MatrixUnit::kFormat>, Bfloat16Row>>>;

}  // namespace fp4::hip
