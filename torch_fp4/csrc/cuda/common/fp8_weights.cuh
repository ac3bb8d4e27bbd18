// Dequantises FP8 (E4M3) weights to bfloat16, exactly and in the way of decode.cuh. Their block
// scales, if they have any, are MXFP4's. No code may be NaN.
#pragma once

#include "core/problem.h"
#include "cuda/common/decode.cuh"

namespace fp4::cuda {

constexpr uint32_t kUnitScale = 127;  // stands in for block scales that a weight lacks
constexpr float kFp8SumCorrection = 1 << (120 - kScaleBoostLog2<Format::mxfp4>);

// Unpacks the bytes `2 * index` and `2 * index + 1` of eight, and multiplies them by `scale`.
FP4_DEVICE Pair decode_fp8_pair(uint32_t low, uint32_t high, int index, Pair scale) {
  const uint32_t sign_extended = permute_bytes(low, high, 0x9180 + 0x2222 * index);
  return multiply_pairs(sign_extended << 4 & 0x87F087F0, scale);
}

// Applies `TileScales`. A float32 scale times a weight would not fit in a bfloat16, so the
// accumulators are instead kept in units of the current tile's scale.
class TileUnits {
 public:
  // For a lane whose rows all lie in the tile of `row`. It loads nothing.
  FP4_DEVICE TileUnits(const Product& p, uint32_t row)
      : scales_(p.w_tile_scales.data +
                min(row, uint32_t(p.n) - 1) / TileScales::kSide * p.w_tile_scales.row_stride) {}

  FP4_DEVICE void request(int tile, bool wanted) { load_if<4>(wanted, scales_ + tile, requested_); }

  // Takes up the requested scale, and returns the factor that converts the sums so far. It also
  // gives the block scale for the tile's weights, which is zero if they are to count as zeros.
  FP4_DEVICE float enter(uint32_t& block_scale) {
    const float scale = __uint_as_float(requested_), previous = unit_;
    const bool is_zero = fabsf(scale) < 0x1p-100f;
    block_scale = is_zero ? 0 : kUnitScale;
    unit_ = is_zero ? unit_ : scale;
    return previous == unit_ ? 1 : __fdividef(previous, unit_);
  }

  FP4_DEVICE float unit() const { return unit_; }

 private:
  const float* scales_;
  uint32_t requested_ = 0;
  float unit_ = 1;
};

template <int kCount>
FP4_DEVICE void scale_sums(float (&sums)[kCount][4], float factor) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) sums[i / 4][i % 4] *= factor;
}

}  // namespace fp4::cuda
