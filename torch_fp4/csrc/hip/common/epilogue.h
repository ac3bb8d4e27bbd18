// The shared epilogue, for four neighbouring columns at a time. It applies the global scales, the
// bias, and a gate or a residual to the accumulators, and then rounds once to the output type.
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

// The first kCount values, to the elements of `data` from `index` on.
template <int kCount>
FP4_DEVICE void store_floats(void* data, Dtype dtype, int64_t index, Floats values) {
  if (dtype == Dtype::float32) {
    __builtin_memcpy(static_cast<float*>(data) + index, &values, kCount * sizeof(float));
  } else {
    const Words2 halves = round_four(values, dtype);
    __builtin_memcpy(static_cast<uint16_t*>(data) + index, &halves, kCount * sizeof(uint16_t));
  }
}

// Rows of partial sums are padded to whole fours.
constexpr int64_t partial_columns(const Product& p) { return round_up(p.n, 4); }

class Epilogue {
 public:
  FP4_INLINE explicit Epilogue(const Product& p) : p_(p) {}

  // Stores the bare sums, as contiguous float32 slices.
  Epilogue(const Product& p, void* partials) {
    p_.n = partial_columns(p);
    p_.out = {partials, Dtype::float32, p.m * p_.n, p_.n, 1};
  }

  // The global scales and biases of four weight rows, which are the same for every token.
  struct Columns {
    int64_t slice, first;
    Floats scale, bias;
  };

  FP4_DEVICE Columns columns(int64_t slice, int64_t first) const {
    Columns result = {slice, first, {1, 1, 1, 1}, {}};
    const auto row = [&](int i) { return p_.stored_row(std::min(first + i, p_.n - 1)); };
    if (p_.w.global_scale.data) {
#pragma unroll
      for (int i = 0; i < 4; ++i) result.scale[i] = p_.w.global_scale.at(slice, row(i));
    }
    if (p_.bias.data) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        result.bias[i] = element(p_.bias, p_.bias.index(slice, 0, row(i)));
    }
    return result;
  }

  // Columns beyond the edge are dropped.
  FP4_DEVICE void operator()(const Columns& columns, int64_t token, Floats sums) const {
    const auto [slice, first, scale, bias] = columns;
    Floats values = sums * scale * p_.x.global_scale.at(slice, token) + bias;
    if (p_.residual.data) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[i] +=
            element(p_.residual, p_.out.index(slice, token, std::min(first + i, p_.n - 1)));
    }
    if (!p_.gate) return store_results<4>(slice, token, first, p_.n, values);
    const Floats gated = {p_.gate(values[0], values[1]), p_.gate(values[2], values[3])};
    store_results<2>(slice, token, first / 2, p_.n / 2, gated);
  }

  // Zeroes what four weight rows would give a token that is in no group.
  FP4_DEVICE void clear(int64_t token, int64_t first) const {
    if (!p_.gate) return store_results<4>(0, token, first, p_.n, Floats{});
    store_results<2>(0, token, first / 2, p_.n / 2, Floats{});
  }

 private:
  template <class View>
  static FP4_DEVICE float element(const View& view, int64_t index) {
    if (view.dtype == Dtype::float32) return static_cast<const float*>(view.data)[index];
    const uint32_t bits = static_cast<const uint16_t*>(view.data)[index];
    return view.dtype == Dtype::float16 ? to_float<Dtype::float16>(bits)
                                        : to_float<Dtype::bfloat16>(bits);
  }

  template <int kCount>
  FP4_DEVICE void store_results(int64_t slice, int64_t token, int64_t first, int64_t end,
                                Floats values) const {
    const auto& out = p_.out;
    const int64_t index = out.index(slice, token, first);
    if (out.column_stride == 1 && first + kCount <= end)
      return store_floats<kCount>(out.data, out.dtype, index, values);
#pragma unroll 1
    for (int i = 0; i < std::min<int64_t>(end - first, kCount); ++i)
      store_floats<1>(out.data, out.dtype, index + i * out.column_stride, Floats{values[i]});
  }

  Product p_;
};

}  // namespace fp4::hip
