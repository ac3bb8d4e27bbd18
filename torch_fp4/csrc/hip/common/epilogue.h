// From sums to results, four neighbours at a time: global scales, bias, and the one rounding.
#pragma once

#include "hip/common/pieces.h"

namespace fp4::hip {

FP4_DEVICE uint32_t round_to_bfloat16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  return (value != value ? kNanBits : bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// To bfloat16 or float16.
FP4_DEVICE Words2 round_four(Floats values, Dtype dtype) {
  Words bits;
  if (dtype == Dtype::bfloat16) {
#pragma unroll
    for (int i = 0; i < 4; ++i) bits[i] = round_to_bfloat16(values[i]);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) bits[i] = bit_cast<uint16_t>(_Float16(values[i]));
  }
  return Words2{bits[0] | bits[1] << 16, bits[2] | bits[3] << 16};
}

// To elements `index` to `index + 3` of `data`.
FP4_DEVICE void store_four(void* data, Dtype dtype, int64_t index, Floats values) {
  if (dtype == Dtype::float32) return store(static_cast<float*>(data) + index, values);
  store(static_cast<uint16_t*>(data) + index, round_four(values, dtype));
}

// Rows of partial sums are padded to whole fours.
constexpr int64_t partial_columns(const Product& p) { return round_up(p.n, 4); }

class Epilogue {
 public:
  explicit Epilogue(const Product& p)
      : m_(p.m),
        n_(p.n),
        w_scale_(p.w.global_scale),
        x_scale_(p.x.global_scale),
        bias_(p.bias),
        out_(p.out) {}

  // Stores the bare sums, as contiguous float32 slices.
  Epilogue(const Product& p, void* partials)
      : m_(p.m), n_(partial_columns(p)), out_{partials, Dtype::float32, m_ * n_, n_, 1} {}

  // What four weight rows add to the results of every token.
  struct Columns {
    int64_t slice, first;
    Floats scale, bias;
  };

  FP4_DEVICE Columns columns(int64_t slice, int64_t first) const {
    Columns result = {slice, first, {1, 1, 1, 1}, {}};
    const auto column = [&](int i) { return std::min(first + i, n_ - 1); };
    if (w_scale_.data) {
#pragma unroll
      for (int i = 0; i < 4; ++i) result.scale[i] = w_scale_.at(slice, column(i));
    }
    if (bias_.data) {
#pragma unroll
      for (int i = 0; i < 4; ++i) result.bias[i] = bias_at(bias_.index(slice, 0, column(i)));
    }
    return result;
  }

  // Results beyond the edges are dropped.
  FP4_DEVICE void operator()(const Columns& columns, int64_t token, Floats sums) const {
    if (token >= m_) return;
    const Floats values = sums * columns.scale * x_scale_.at(columns.slice, token) + columns.bias;
    const int64_t index = out_.index(columns.slice, token, columns.first);
    if (out_.column_stride == 1 && columns.first + 4 <= n_)
      return store_four(out_.data, out_.dtype, index, values);
#pragma unroll 1
    for (int i = 0; i < std::min<int64_t>(n_ - columns.first, 4); ++i)
      store_one(index + i * out_.column_stride, values[i]);
  }

 private:
  FP4_DEVICE float bias_at(int64_t index) const {
    if (bias_.dtype == Dtype::float32) return static_cast<const float*>(bias_.data)[index];
    const uint32_t bits = static_cast<const uint16_t*>(bias_.data)[index];
    return bias_.dtype == Dtype::float16 ? to_float<Dtype::float16>(bits)
                                         : to_float<Dtype::bfloat16>(bits);
  }

  FP4_DEVICE void store_one(int64_t index, float value) const {
    if (out_.dtype == Dtype::float32) return store(static_cast<float*>(out_.data) + index, value);
    static_cast<uint16_t*>(out_.data)[index] = round_four(Floats{value}, out_.dtype)[0];
  }

  int64_t m_, n_;
  GlobalScale w_scale_, x_scale_;
  FloatView<const void> bias_;
  FloatView<void> out_;
};

}  // namespace fp4::hip
