// A pipeline stage of gemm_mma_async.cu, and the copies that fill it.
#pragma once

#include <cstddef>

#include "cuda/common/decode.cuh"
#include "cuda/common/groups.cuh"
#include "cuda/common/row_steps.cuh"

namespace fp4::cuda::async {

constexpr int kStageK = kMmaWarpK;
constexpr int kTokenChunks = 2 * kStageK / sizeof(uint4);

template <class Weights, int kTileRows, int kTileTokens>
struct Shape {
  static constexpr int kRows = kTileRows, kTokens = kTileTokens;
  static constexpr int kWarps = kAsyncWarps, kThreads = kWarps * kWarpSize;
  static constexpr int kRowTiles = kRows / kWarps / 16, kTokenTiles = kTokens / 8;  // of a warp
  static constexpr int kPieceChunks = bits_per_element(Weights::kStored) / 4;
  static constexpr Format kFormat = Weights::kFormat;
  static constexpr bool kAlwaysHasScales = Weights::kStored == Dtype::e2m1;

  // A lane has two rows in every 16, and codes and scales are listed by those.
  struct Stage {
    uint4 codes[kWarps][2 * kRowTiles][kPieceChunks][kWarpSize];
    // A row's scales have any alignment. Its quad copies them from the aligned word before.
    uint8_t scales[kWarps][2 * kRowTiles][kWarpSize / 4][16];
    uint4 x[kTokens][kTokenChunks];  // see `swizzled`

    // Half of the lane's piece of its i-th row.
    FP4_DEVICE auto own_run(int i, int half) const {
      const auto& row = codes[threadIdx.x / kWarpSize][i];
      if constexpr (kPieceChunks == 1) {
        return reinterpret_cast<const uint2*>(&row[0][lane()])[half];
      } else {
        return row[half][lane()];
      }
    }
  };
  static_assert(sizeof(Stage) == async_stage_bytes({kRows, kTokens}, Weights::kStored));
  static constexpr int kSlots = async_slots({kRows, kTokens}, Weights::kStored);

  // The first of a lane's weight rows.
  static FP4_DEVICE int own_row() {
    return blockIdx.y * kRows + threadIdx.x / kWarpSize * 16 * kRowTiles + lane() / 4 * 2;
  }
};

// Where a token keeps a chunk. A quarter warp reads one word of each piece of two tokens, and this
// puts those in different banks.
FP4_DEVICE uint32_t swizzled(uint32_t token, uint32_t chunk) {
  return chunk ^ (token % 2 * 2 + chunk / 8);
}

// In bytes, and an address.
struct Strides {
  RowSteps codes, scales;
  uint32_t four_scales;
  int64_t part_of_x;
  uintptr_t scales_end;  // tiled layouts end in a whole word

  explicit Strides(const Product& p)
      : codes(RowSteps::of_codes(p)),
        scales(RowSteps::of_scales(p)),
        four_scales(scale_column_offset(p.w.scales.layout, 4)),
        part_of_x(p.slices * p.x.slice_stride),
        scales_end(p.w.scales.layout == ScaleLayout::row
                       ? reinterpret_cast<uintptr_t>(p.w.scales.row(p.slices - 1, p.n - 1)) +
                             p.k / block_size(p.format)
                       : UINTPTR_MAX) {}
};

// What one block does.
struct Work {
  int slice, first_token, end_token, part, first_stage, end_stage;
};

// Copies a thread's share of each stage in turn. What lies past an edge becomes zeros.
template <class S>
class StageCopier {
  using Stage = typename S::Stage;
  static constexpr int kRows = 2 * S::kRowTiles;                          // of a lane
  static constexpr int kCodeBytes = 4 * S::kPieceChunks * sizeof(uint4);  // of a row in a stage
  static constexpr int kBlock = block_size(S::kFormat), kScaleBytes = kStageK / kBlock;

 public:
  FP4_DEVICE StageCopier(const Product& p, const Strides& strides, const Work& work)
      : p_(p),
        strides_(strides),
        rows_left_(int(p.n) - S::own_row()),
        tokens_left_(work.end_token - work.first_token - own_token()),
        k_left_(min(work.end_stage * kStageK, int(p.k)) - work.first_stage * kStageK),
        inner_k_(__all_sync(kAllLanes, has_row(kRows - 1)) ? 2 * kStageK : INT32_MAX),
        codes_(p.w.row(work.slice, p.stored_row(S::own_row())) + work.first_stage * kCodeBytes +
               member() * sizeof(uint4)),
        x_(p.x.row(work.slice, work.first_token + own_token()) + work.part * strides.part_of_x +
           2 * work.first_stage * kStageK + own_chunk() * sizeof(uint4)) {
    const uint8_t* first = p.w.scales.row(work.slice, p.stored_row(S::own_row()));
#pragma unroll
    for (int i = 0; i < 2; ++i, first += strides.scales.one) {
      skews_[i] = reinterpret_cast<uintptr_t>(first) % 4;  // the same in every 16 rows
      scales_[i] = row_address(first - skews_[i], work.first_stage * (kScaleBytes / 4) + member(),
                               strides.four_scales);
    }
  }

  FP4_DEVICE bool has_scales() const { return S::kAlwaysHasScales || p_.w.scales.data; }

  // Those of the lane's piece of its i-th row.
  FP4_DEVICE uint32_t scales(const Stage& stage, int i) const {
    const uint8_t* row = stage.scales[warp()][i][lane() / 4] + skews_[i % 2];
    return reinterpret_cast<const ScaleBytes<S::kFormat>*>(row)[member()];
  }

  FP4_DEVICE void prefetch() const {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      prefetch_to_l2_if(member() == 0 && has_row(i), codes_ + strides_.codes.to(i / 2, i % 2));
  }

  FP4_DEVICE void copy_next(const Stage& stage) {
    const uint32_t to = __cvta_generic_to_shared(&stage);
    if (k_left_ >= inner_k_) {
      copy<false>(to);
    } else if (k_left_ > 0) {
      copy<true>(to);
    }
    commit_chunks();
    codes_ += kCodeBytes, x_ += 2 * kStageK, k_left_ -= kStageK;
#pragma unroll
    for (const uint8_t*& row : scales_) row += kScaleBytes / 4 * strides_.four_scales;
  }

 private:
  static FP4_DEVICE int warp() { return threadIdx.x / kWarpSize; }
  static FP4_DEVICE int member() { return threadIdx.x % 4; }
  static FP4_DEVICE int own_token() { return threadIdx.x / kTokenChunks; }
  static FP4_DEVICE int own_chunk() { return threadIdx.x % kTokenChunks; }
  FP4_DEVICE bool has_row(int i) const { return i / 2 * 16 + i % 2 < rows_left_; }

  template <bool kNearEdge>
  FP4_DEVICE void copy(uint32_t stage) const {
    copy_codes<kNearEdge>(stage + warp() * sizeof(Stage::codes[0]));
    if (has_scales())
      copy_scales<kNearEdge>(stage + offsetof(Stage, scales) + warp() * sizeof(Stage::scales[0]));
    copy_x<kNearEdge>(stage + offsetof(Stage, x));
  }

  // A quad copies 64 consecutive bytes at a time.
  template <bool kNearEdge>
  FP4_DEVICE void copy_codes(uint32_t own) const {
#pragma unroll
    for (int j = 0; j < S::kPieceChunks; ++j) {
      const int chunk = 4 * j + member(), piece = chunk / S::kPieceChunks;
      const uint32_t to =
          own + (chunk % S::kPieceChunks * kWarpSize + lane() / 4 * 4 + piece) * sizeof(uint4);
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        copy_chunk_or_zeros(to + i * sizeof(Stage::codes[0][0]),
                            codes_ + strides_.codes.to(i / 2, i % 2) + 4 * j * sizeof(uint4),
                            !kNearEdge || (has_row(i) && piece * kPiece < k_left_));
    }
  }

  template <bool kNearEdge>
  FP4_DEVICE void copy_scales(uint32_t own) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int wanted = kNearEdge ? min(k_left_, kStageK) / kBlock : kScaleBytes;
      const int bytes = wanted + skews_[i % 2] - 4 * member();
      const uint32_t to = own + i * sizeof(Stage::scales[0][0]) + 4 * lane();
      const uint8_t* from = scales_[i % 2] + strides_.scales.to(i / 2, 0);
      if constexpr (kNearEdge) {
        copy_first_bytes(to, from, has_row(i) ? min(max(bytes, 0), 4) : 0);
      } else {
        copy_word_if(bytes > 0, to, from);
      }
    }
  }

  // The rest of the word becomes zeros. cp.async may read all of it, even past the tensor's end.
  FP4_DEVICE void copy_first_bytes(uint32_t to, const uint8_t* from, int bytes) const {
    const bool is_cut = bytes > 0 && reinterpret_cast<uintptr_t>(from) + 4 > strides_.scales_end;
    uint32_t each[3] = {};
#pragma unroll
    for (int i = 0; i < 3; ++i) load_if<1>(is_cut && i < bytes, from + i, each[i]);
    if (is_cut) {
      *static_cast<uint32_t*>(__cvta_shared_to_generic(to)) =
          each[0] | each[1] << 8 | each[2] << 16;
    } else {
      copy_word_in_part(to, from, bytes);
    }
  }

  template <bool kNearEdge>
  FP4_DEVICE void copy_x(uint32_t first) const {
    const uint32_t to = first + own_token() * sizeof(Stage::x[0]) +
                        swizzled(own_token(), own_chunk()) * sizeof(uint4);
    const int tokens = !kNearEdge || 8 * own_chunk() < k_left_ ? tokens_left_ : 0;
#pragma unroll
    for (int token = 0; token < S::kTokens; token += S::kThreads / kTokenChunks)
      copy_chunk_or_zeros(to + token * sizeof(Stage::x[0]), row_address(x_, token, p_.x.row_stride),
                          token < tokens);
  }

  const Product& p_;
  const Strides& strides_;
  int rows_left_, tokens_left_, k_left_;
  int inner_k_;  // with this much of k left, no copy of the warp's weights can pass an edge
  const uint8_t *codes_, *x_, *scales_[2];
  int skews_[2];
};

}  // namespace fp4::cuda::async
