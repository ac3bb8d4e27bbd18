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
  float scale, correction, bias;

  // `correction` is the power of two that the decoder left out. Rows past the end are harmless.
  FP4_DEVICE RowTerms(const Product& p, int64_t slice, int64_t row, float correction) : correction(correction) {
    row = min(row, p.n - 1);
    scale = p.w.global_scale.at(slice, row);
    bias = p.bias.data ? load_float(p.bias.data, p.bias.dtype, p.bias.index(slice, 0, row)) : 0.0f;
  }

  FP4_DEVICE float finish(float sum, float token_scale) const {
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
        terms_{{p, slice, first_row, correction}, {p, slice, first_row + 1, correction}} {}

  // sums[i] is mma's fragment for the tokens `first_token + 8 * i` and the one after.
  template <int kCount>
  FP4_DEVICE void operator()(int64_t first_token, const float (&sums)[kCount][4]) const {
    const int64_t index = p_.out.index(slice_, first_token, row_);
    const int tokens = int(min(p_.m - first_token, int64_t(8 * kCount)));
    const bool paired = p_.out.column_stride == 1 && row_ + 1 < p_.n &&
                        (reinterpret_cast<uintptr_t>(p_.out.data) / 2 + index) % 2 == 0 &&
                        p_.out.row_stride % 2 == 0;
    uint16_t* narrow = static_cast<uint16_t*>(p_.out.data) + index;
    if (paired && p_.out.dtype == Dtype::bfloat16) {
      for_each_token(first_token, tokens, sums, [&](int64_t offset, float first, float second) {
        *reinterpret_cast<uint32_t*>(narrow + offset) = round_two<Dtype::bfloat16>(first, second);
      });
    } else if (paired && p_.out.dtype == Dtype::float16) {
      for_each_token(first_token, tokens, sums, [&](int64_t offset, float first, float second) {
        *reinterpret_cast<uint32_t*>(narrow + offset) = round_two<Dtype::float16>(first, second);
      });
    } else if (row_ < p_.n) {
      for_each_token(first_token, tokens, sums, [&](int64_t offset, float first, float second) {
        store_float(p_.out.data, p_.out.dtype, index + offset, first);
        if (row_ + 1 < p_.n)
          store_float(p_.out.data, p_.out.dtype, index + offset + p_.out.column_stride, second);
      });
    }
  }

 private:
  template <int kCount, class Write>
  FP4_DEVICE void for_each_token(int64_t first_token, int tokens, const float (&sums)[kCount][4],
                                 Write write) const {
    if (tokens <= 0) return;
    const GlobalScale& x = p_.x.global_scale;
    const auto visit = [&](auto token_scale) {
#pragma unroll
      for (int i = 0; i < 2 * kCount; ++i) {
        const int token = i / 2 * 8 + i % 2;
        if (token < tokens) {
          const float scale = token_scale(token);
          write(token * p_.out.row_stride, terms_[0].finish(sums[i / 2][i % 2], scale),
                terms_[1].finish(sums[i / 2][2 + i % 2], scale));
        }
      }
    };
    if (kCount > 1 && x.row_stride == 0) {
      visit([scale = x.at(slice_, 0)](int) { return scale; });
    } else {
      visit([&](int token) { return x.at(slice_, first_token + token); });
    }
  }

  const Product& p_;
  int64_t slice_, row_;
  RowTerms terms_[2];
};

}  // namespace fp4::cuda
