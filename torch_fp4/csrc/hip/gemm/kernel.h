// The template of all AMD GEMMs, for either the scaled or the bfloat16 MFMA. It has been compiled
// and simulated, but has not run on a GPU.
//
// Shapes: any m, n and k; gemv is the case of one token. A grouped GEMM differs only in how a block
//   finds its tokens. A gate changes only the order of the weight rows and the epilogue.
// Layout: only one wave needs a given weight, so weights go straight from global memory to the
//   registers that the MFMA reads. x is double-buffered in LDS, for all four waves to use. Both are
//   loaded one pipeline stage ahead of the MFMAs.
// Work split: a block computes one tile over a range of stages along k. Its four waves divide
//   either the tile's rows or each stage's k.
// Limit: expected to be memory bandwidth with few tokens, and MFMA throughput with many.
#pragma once

#include <utility>

#include "hip/gemm/feeds.h"
#include "hip/gemm/staging.h"

namespace fp4::hip {

template <class MatrixUnit, Tile kTile>
union SharedMemory {
  Stage<MatrixUnit, kTile> stages[2];
  Floats sums[kBlockWaves][kTile.waves_split_k ? kTile.wave_row_groups() : 1][kWaveSize];
};

// One wave's share of a tile: some groups of weight rows, against all the tokens.
template <class MatrixUnit, Tile kTile, class Row>
class WaveTile {
  static constexpr int kRowGroups = kTile.wave_row_groups();
  static constexpr int kTokenGroups = kTile.token_groups();
  static constexpr int kSteps = kTile.wave_steps();

 public:
  struct Weights {
    typename Row::Piece pieces[kSteps][kRowGroups];
  };

  FP4_DEVICE WaveTile(const Job& job, const Place& place)
      : first_row_(int64_t(place.row_tile) * kTile.rows +
                   (kTile.waves_split_k ? 0 : wave() * kRowGroups * kGroupRows)),
        first_step_(kTile.waves_split_k ? wave() * kSteps : 0) {
    const Product& p = job.product;
#pragma unroll
    for (int r = 0; r < kRowGroups; ++r) {
      const int64_t row = first_row_ + r * kGroupRows + lane_row();
      rows_[r] = Row(p.w, place.tokens.slice, p.stored_row(std::min(row, p.n - 1)));
    }
  }

  FP4_DEVICE Weights load_weights(uint32_t stage, uint32_t parts, int64_t k) const {
    Weights weights;
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
      const uint32_t piece = lane_piece((stage * kTile.steps + first_step_ + s) / parts);
#pragma unroll
      for (int r = 0; r < kRowGroups; ++r) weights.pieces[s][r] = rows_[r](piece, k);
    }
    return weights;
  }

  FP4_DEVICE void accumulate(const Weights& weights, const Stage<MatrixUnit, kTile>* stage) {
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
      typename MatrixUnit::Piece w[kRowGroups];
#pragma unroll
      for (int r = 0; r < kRowGroups; ++r) w[r] = MatrixUnit::prepare(weights.pieces[s][r]);
#pragma unroll
      for (int t = 0; t < kTokenGroups; ++t) {
        const auto x = stage->fragments[first_step_ + s][t].get();
#pragma unroll
        for (int r = 0; r < kRowGroups; ++r)
          sums_[r][t] = MatrixUnit::multiply(w[r], x, sums_[r][t]);
      }
    }
  }

  FP4_DEVICE void finish(const Job& job, const Place& place,
                         SharedMemory<MatrixUnit, kTile>& shared) {
#pragma unroll
    for (int i = 0; i < kRowGroups * kTokenGroups; ++i)
      pin(sums_[i / kTokenGroups][i % kTokenGroups]);
    if constexpr (kTile.waves_split_k) {
      add_up_waves(job, place, shared);
    } else {
      store_groups(job, place, 0, sums_);
    }
  }

 private:
  // Wave r finishes row group r. The order of its additions is fixed.
  FP4_DEVICE void add_up_waves(const Job& job, const Place& place,
                               SharedMemory<MatrixUnit, kTile>& shared) const {
    static_assert(kTokenGroups == 1 && kRowGroups <= kBlockWaves);
    __syncthreads();  // the sums take the stages' place
#pragma unroll
    for (int r = 0; r < kRowGroups; ++r) shared.sums[wave()][r][lane()] = sums_[r][0];
    __syncthreads();  // every wave's sums are there
    if (wave() >= kRowGroups) return;
    Floats total[1][1] = {};
#pragma unroll
    for (const auto& sums : shared.sums) total[0][0] += sums[wave()][lane()];
    store_groups(job, place, wave(), total);
  }

  // Tokens are the outer loop. Otherwise their lane masks would not fit in the scalar registers.
  template <int kGroups>
  FP4_DEVICE void store_groups(const Job& job, const Place& place, int first_group,
                               const Floats (&sums)[kGroups][kTokenGroups]) const {
    const int64_t first_column = first_row_ + first_group * kGroupRows + lane() / kGroupRows * 4;
    Epilogue::Columns columns[kGroups];
#pragma unroll
    for (int r = 0; r < kGroups; ++r)
      columns[r] = job.epilogue.columns(place.out_slice, first_column + r * kGroupRows);
#pragma unroll
    for (int t = 0; t < kTokenGroups; ++t) {
      const int token = t * kGroupRows + lane_row();
      if (token >= place.tokens.count) continue;
#pragma unroll
      for (int r = 0; r < kGroups; ++r)
        job.epilogue(columns[r], place.tokens.first + token, sums[r][t]);
    }
  }

  int64_t first_row_;
  int first_step_;
  Row rows_[kRowGroups];
  Floats sums_[kRowGroups][kTokenGroups] = {};
};

// Zeroes a tile of rows past the last group. A spare tile has no rows.
template <Tile kTile>
FP4_DEVICE void clear_tile(const Job& job, const Place& place) {
  constexpr int kFours = kTile.rows / 4;
  const int64_t first_column = int64_t(place.row_tile) * kTile.rows + threadIdx.x % kFours * 4;
  for (int token = threadIdx.x / kFours; token < place.tokens.count;
       token += kBlockThreads / kFours)
    job.epilogue.clear(place.tokens.first + token, first_column);
}

// Tells the compiler that the buffers differ. It would otherwise wait for the copy into one before
// it reads the other.
template <class Buffer, class Body>
FP4_DEVICE void with_distinct(const Buffer* __restrict__ full, Buffer* __restrict__ empty,
                              Body body) {
  body(full, empty);
}

template <class MatrixUnit, Tile kTile, Feed kFeed>
__global__ void __launch_bounds__(kBlockThreads, /*waves on a SIMD=*/2) gemm_kernel(Job job) {
  if constexpr (MatrixUnit::kExists) {
    auto& shared = *reinterpret_cast<SharedMemory<MatrixUnit, kTile>*>(lds);
    const Product& p = job.product;
    const Place place = find_place<MatrixUnit::kUnit>(job, kTile.tokens);
    if (MatrixUnit::kUnit == Unit::bf16 && place.tokens.slice == p.slices)
      return clear_tile<kTile>(job, place);
    const uint32_t parts = kFeed == Feed::staged && MatrixUnit::kUnit == Unit::bf16 ? job.parts : 1;
    // Only the staged kernels handle a k that ends inside a piece, since that costs more loads.
    using WeightRow = std::conditional_t<kFeed == Feed::staged, AnyPackedRow<MatrixUnit::kFormat>,
                                         PackedRow<MatrixUnit::kFormat>>;
    FeedOf<MatrixUnit, kTile, kFeed> feed(job, place);
    WaveTile<MatrixUnit, kTile, WeightRow> tile(job, place);

    int current = 0;
    feed.start(place.first_stage, &shared.stages[current]);
    auto weights = tile.load_weights(place.first_stage, parts, p.k);
    keep_order();
    feed.finish(&shared.stages[current]);
    __syncthreads();  // the first stage is whole

    for (uint32_t next = place.first_stage + 1; next < place.end_stage; ++next, current ^= 1) {
      with_distinct(&shared.stages[current], &shared.stages[current ^ 1],
                    [&](auto* full, auto* empty) __attribute__((always_inline)) {
                      feed.start(next, empty);
                      const auto next_weights = tile.load_weights(next, parts, p.k);
                      keep_order();
                      tile.accumulate(weights, full);
                      keep_order();
                      feed.finish(empty);
                      weights = next_weights;
                    });
      __syncthreads();  // the buffers change roles
    }
    tile.accumulate(weights, &shared.stages[current]);
    tile.finish(job, place, shared);
  }
}

template <class MatrixUnit, size_t kIndex>
void launch_if_planned(Job job, const Plan& plan, hipStream_t stream) {
  constexpr Variant kVariant = kVariants[kIndex];
  if constexpr (kVariant.unit == MatrixUnit::kUnit) {
    constexpr size_t kLdsBytes = sizeof(SharedMemory<MatrixUnit, kVariant.tile>);
    static_assert(kLdsBytes <= 64 * 1024, "all that gfx942 has");
    if (plan.variant != kVariant) return;
    for (; job.first_block < plan.blocks; job.first_block += job.blocks) {
      job.blocks = std::min(plan.blocks - job.first_block, kMaxGridBlocks);
      launch(gemm_kernel<MatrixUnit, kVariant.tile, kVariant.feed>, job.blocks, kLdsBytes, stream,
             job);
    }
  }
}

template <class MatrixUnit>
void launch_gemm(const Product& p, const Plan& plan, const Epilogue& epilogue, Scratch& scratch,
                 hipStream_t stream) {
  const bool is_staged = plan.variant.feed == Feed::staged;
  const Job job = {.product = p,
                   .parts = uint32_t(plan.parts),
                   .token_tiles = uint32_t(plan.token_tiles),
                   .row_tiles = uint32_t(plan.row_tiles),
                   .k_split = uint32_t(plan.k_split),
                   .stages = uint32_t(plan.stages),
                   .stages_per_block = uint32_t(plan.stages_per_block()),
                   .first_block = 0,
                   .blocks = 0,
                   .staged_x = is_staged ? stage_x<MatrixUnit>(p, plan, scratch, stream) : nullptr,
                   .epilogue = epilogue};
  [&]<size_t... kIndices>(std::index_sequence<kIndices...>) {
    (launch_if_planned<MatrixUnit, kIndices>(job, plan, stream), ...);
  }(std::make_index_sequence<std::size(kVariants)>());
}

}  // namespace fp4::hip
