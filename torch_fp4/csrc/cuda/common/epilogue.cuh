// From sums to results: global scales and bias in float32, then the one rounding.
#pragma once

#include <cuda_fp16.h>

#include "core/problem.h"
#include "cuda/common/ptx.cuh"

namespace fp4::cuda {

FP4_DEVICE float load_float(const void* data, Dtype dtype, int64_t index) {
  if (dtype == Dtype::float32) return static_cast<const float*>(data)[index];
  if (dtype == Dtype::float16) return __half2float(static_cast<const __half*>(data)[index]);
  return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[index]);
}

FP4_DEVICE void store_float(void* data, Dtype dtype, int64_t index, float value) {
  if (dtype == Dtype::float32) {
    static_cast<float*>(data)[index] = value;
  } else if (dtype == Dtype::float16) {
    static_cast<__half*>(data)[index] = __float2half(value);
  } else {
    static_cast<__nv_bfloat16*>(data)[index] = __float2bfloat16(value);
  }
}

// Two floats as two values of a 16-bit type.
template <Dtype kDtype>
FP4_DEVICE uint32_t round_two(float first, float second) {
  if constexpr (kDtype == Dtype::float16) {
    return bit_cast<uint32_t>(__floats2half2_rn(first, second));
  } else {
    return as_pair(__floats2bfloat162_rn(first, second));
  }
}

// What one weight row adds to the epilogue. Kernels load it early, to hide the latency.
struct RowTerms {
  float scale, bias;

  // Rows past the end are harmless.
  FP4_DEVICE RowTerms(const Product& p, int64_t slice, int64_t row) {
    row = min(row, p.n - 1);
    scale = p.w.global_scale.at(slice, row);
    bias = p.bias.data ? load_float(p.bias.data, p.bias.dtype, p.bias.index(slice, 0, row)) : 0.0f;
  }

  // `correction` is the power of two that the decoder left out.
  FP4_DEVICE float finish(float sum, float correction, float token_scale) const {
    return fmaf(sum * (scale * correction), token_scale, bias);
  }
};

// Stores a lane's share of the tensor cores' results. Kernels give a lane two neighbouring weight
// rows as its rows g and g + 8, so that a quarter warp writes whole sectors of the output.
class FragmentStore {
 public:
  FP4_DEVICE FragmentStore(const Product& p, int64_t slice, int64_t first_row, float correction)
      : p_(p),
        slice_(slice),
        row_(first_row),
        correction_(correction),
        terms_{{p, slice, first_row}, {p, slice, first_row + 1}},
        first_token_scale_(p.x.global_scale.at(slice, 0)) {}

  // sums[i] is mma's fragment for the tokens `first_token + 8 * i` and the one after, for i below
  // `count`. The sums are used up. The whole warp must call it.
  template <int kCount>
  FP4_DEVICE void operator()(int64_t first_token, float (&sums)[kCount][4],
                             int count = kCount) const {
    const GlobalScale& x = p_.x.global_scale;
    if (x.row_stride == 0 || !x.data) {
      finish(sums, [&](int) { return first_token_scale_; });
    } else {
      // The warp loads the tokens' scales together, and hands them round.
      const int lane = threadIdx.x % kWarpSize, own = lane % 4 * 2;
      float scales[ceil_div(8 * kCount, kWarpSize)];
#pragma unroll
      for (int i = 0; i < std::size(scales); ++i)
        scales[i] = x.at(slice_, min(first_token - own + kWarpSize * i + lane, p_.m - 1));
      finish(sums, [&](int token) {
        return __shfl_sync(kAllLanes, scales[token / kWarpSize], token + own);
      });
    }

    if (row_ >= p_.n || first_token >= p_.m) return;
    const int tokens = int(min(p_.m - first_token, int64_t(8 * count)));
    const FloatView<void>& out = p_.out;
    const int64_t index = out.index(slice_, first_token, row_);
    const bool paired =
        out.column_stride == 1 && out.dtype != Dtype::float32 &&
        (p_.n | out.slice_stride | out.row_stride | reinterpret_cast<uintptr_t>(out.data) / 2) %
                2 ==
            0;
    if (!paired) {
      for_each_token(index, tokens, sums, [&](int64_t at, float first, float second) {
        store_float(out.data, out.dtype, at, first);
        if (row_ + 1 < p_.n) store_float(out.data, out.dtype, at + out.column_stride, second);
      });
    } else if (out.dtype == Dtype::bfloat16) {
      store_pairs<Dtype::bfloat16>(index, tokens, sums);
    } else {
      store_pairs<Dtype::float16>(index, tokens, sums);
    }
  }

 private:
  template <int kCount, class TokenScale>
  FP4_DEVICE void finish(float (&sums)[kCount][4], TokenScale token_scale) const {
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const float scale = token_scale(i / 2 * 8 + i % 2);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        float& sum = sums[i / 2][2 * row + i % 2];
        sum = terms_[row].finish(sum, correction_, scale);
      }
    }
  }

  template <Dtype kDtype, int kCount>
  FP4_DEVICE void store_pairs(int64_t index, int tokens, const float (&sums)[kCount][4]) const {
    uint16_t* out = static_cast<uint16_t*>(p_.out.data);
    for_each_token(out + index, tokens, sums, [](uint16_t* at, float first, float second) {
      *reinterpret_cast<uint32_t*>(at) = round_two<kDtype>(first, second);
    });
  }

  // `at` is an index or a pointer.
  template <class Place, int kCount, class Write>
  FP4_DEVICE void for_each_token(Place at, int tokens, const float (&sums)[kCount][4],
                                 Write write) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i, at += 8 * p_.out.row_stride) {
      if (8 * i < tokens) write(at, sums[i][0], sums[i][2]);
      if (8 * i + 1 < tokens) write(at + p_.out.row_stride, sums[i][1], sums[i][3]);
    }
  }

  const Product& p_;
  int64_t slice_, row_;
  float correction_;
  RowTerms terms_[2];
  float first_token_scale_;
};

}  // namespace fp4::cuda
