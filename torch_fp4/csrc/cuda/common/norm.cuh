// Building blocks of an RMS norm. A block's threads share one token, and each thread handles eight
// elements at a time.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/common/pieces.cuh"

namespace fp4::cuda {

template <Dtype kDtype>
using Eight = FloatPiece<kDtype, 8>;

template <Dtype kDtype, int kElements>
FP4_DEVICE float sum_of_squares(const FloatPiece<kDtype, kElements>& x) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kElements; ++i) sum = fmaf(x[i], x[i], sum);
  return sum;
}

FP4_DEVICE float sum_over_warp(float value) {
#pragma unroll
  for (int lanes = 1; lanes < kWarpSize; lanes *= 2)
    value += __shfl_xor_sync(kAllLanes, value, lanes);
  return value;
}

// Computes a token's normalising factor from the sums of squares that a block's first `warps` warps
// hold.
class BlockNorm {
 public:
  FP4_DEVICE BlockNorm(const Norm& norm, float k, int warps) : norm_(norm), k_(k), warps_(warps) {}

  FP4_DEVICE void add(float squares, int warp) const {
    squares = sum_over_warp(squares);
    if (lane() == 0) of_warps()[warp] = squares;
  }

  // A barrier must separate this from the calls to `add`.
  FP4_DEVICE float factor() const {
    return norm_.factor(__fdividef(sum_over_warp(lane() < warps_ ? of_warps()[lane()] : 0), k_));
  }

 private:
  static FP4_DEVICE float* of_warps() {
    __shared__ float sums[kWarpSize];
    return sums;
  }

  const Norm& norm_;
  float k_;
  int warps_;
};

template <Dtype kDtype, Dtype kWeightDtype, int kElements>
FP4_DEVICE auto normalize(const Norm& norm, const FloatPiece<kDtype, kElements>& x, float factor,
                          const FloatPiece<kWeightDtype, kElements>& weight) {
  const auto at = [&](int i) { return norm(x[i], factor, weight[i]); };
  FloatPiece<kDtype, kElements> result;
#pragma unroll
  for (int i = 0; i < result.kWords; ++i) {
    result.words[i] = kDtype == Dtype::float32 ? __float_as_uint(at(i))
                                               : round_two<kDtype>(at(2 * i), at(2 * i + 1));
  }
  return result;
}

}  // namespace fp4::cuda
