// The shared epilogue. It applies the global scales, the bias, and a gate or a residual to the
// accumulators, all in float32, and then rounds once to the output type.
#pragma once

#include <cuda_fp16.h>

#include <type_traits>

#include "cuda/common/groups.cuh"

namespace fp4::cuda {

FP4_DEVICE void store_float(void* data, Dtype dtype, int64_t index, float value) {
  __builtin_assume(__isGlobal(data));
  if (dtype == Dtype::float32) {
    static_cast<float*>(data)[index] = value;
  } else if (dtype == Dtype::float16) {
    static_cast<__half*>(data)[index] = __float2half(value);
  } else {
    static_cast<__nv_bfloat16*>(data)[index] = __float2bfloat16(value);
  }
}

FP4_DEVICE void* address_of(const FloatView<void>& out, int64_t slice, int64_t row,
                            int64_t column) {
  return static_cast<char*>(out.data) +
         (out.index(slice, row, column) << (out.dtype == Dtype::float32 ? 2 : 1));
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

// Gate's own operator, with the fast exponential and division.
FP4_DEVICE float apply_gate(const Gate& g, float gate, float up) {
  gate = min_or_nan(gate, g.limit);
  up = -min_or_nan(-min_or_nan(up, g.limit), g.limit);
  return (up + g.up_shift) * __fdividef(gate, 1 + __expf(-g.alpha * gate));
}

// For an even lane that holds a gate value, and the next lane that holds its up value. Both must
// call it, and the even lane gets the result.
FP4_DEVICE float apply_gate_across_lanes(const Gate& g, float own) {
  return apply_gate(g, own, __shfl_xor_sync(3 << (lane() & ~1), own, 1));
}

FP4_DEVICE float float_from_bits(uint32_t bits, Dtype dtype) {
  return dtype == Dtype::float16 ? __half2float(__ushort_as_half(bits))
                                 : __uint_as_float(dtype == Dtype::float32 ? bits : bits << 16);
}

// An element of any float type. The constructor issues the load, and only `value` waits for it.
class LoadedFloat {
 public:
  LoadedFloat() = default;
  FP4_DEVICE LoadedFloat(const void* data, Dtype dtype, int64_t index, bool present = true) {
    const bool is_wide = dtype == Dtype::float32;
    load_if<4>(present && is_wide, static_cast<const uint32_t*>(data) + index, bits_);
    load_if<2>(present && !is_wide, static_cast<const uint16_t*>(data) + index, bits_);
  }

  FP4_DEVICE float value(Dtype dtype) const { return float_from_bits(materialize(bits_), dtype); }

 private:
  uint32_t bits_ = 0;
};

// For the result at `index` in `out`. Zero if the product has none.
FP4_DEVICE LoadedFloat load_residual(const Product& p, int64_t index, bool present) {
  return {p.residual.data, p.residual.dtype, index, present && p.residual.data};
}

// Computes the result from an accumulator and its token's global scale.
struct Finisher {
  float scale, bias;

  FP4_DEVICE float operator()(float sum, float token_scale) const {
    return fmaf(sum * scale, token_scale, bias);
  }
};

// The global scale and bias of one weight row. Kernels load them early to hide the latency, and
// nothing waits for the loads until `finisher`.
class RowTerms {
 public:
  RowTerms() = default;
  // Rows past the end are harmless.
  FP4_DEVICE RowTerms(const Product& p, int64_t slice, int64_t row) {
    row = p.stored_row(min(row, p.n - 1));
    scale_ = p.w.global_scale.at(slice, row);
    if (p.bias.data) bias_ = {p.bias.data, p.bias.dtype, p.bias.index(slice, 0, row)};
  }

  // `correction` is the power of two that unpacking left out.
  FP4_DEVICE Finisher finisher(const Product& p, float correction) const {
    const float scale = __uint_as_float(materialize(__float_as_uint(scale_))) * correction;
    return {scale, bias_.value(p.bias.dtype)};
  }

 private:
  float scale_;
  LoadedFloat bias_;
};

// Stores a lane's share of the tensor cores' results. Kernels give a lane two neighbouring weight
// rows as its rows g and g + 8, so that a quarter warp writes whole sectors of the output.
template <bool kScalesTokens>  // whether x may have global scales
class FragmentStore {
 public:
  FP4_DEVICE FragmentStore(const Product& p, const Group& group, int64_t first_row,
                           float correction)
      : p_(p),
        group_(group),
        row_(first_row),
        correction_(correction),
        terms_{{p, group.slice, first_row}, {p, group.slice, first_row + 1}},
        first_token_scale_(kScalesTokens ? p.x.global_scale.at(group.slice, 0) : 1) {}

  FP4_DEVICE void move_down(int rows) {
    row_ += rows;
    terms_[0] = {p_, group_.slice, row_}, terms_[1] = {p_, group_.slice, row_ + 1};
  }

  // sums[i] is mma's fragment for the tokens `first_token + 8 * i` and the one after, for i below
  // `count`. It overwrites `sums`. The whole warp must call it.
  template <int kCount>
  FP4_DEVICE void operator()(int64_t first_token, float (&sums)[kCount][4],
                             int count = kCount) const {
    const GlobalScale& x = p_.x.global_scale;
    if (!kScalesTokens || x.row_stride == 0 || !x.data) {
      finish(sums, [&](int) { return first_token_scale_; });
    } else {
      // The warp loads the tokens' scales together, and distributes them by shuffles.
      const int own = lane() % 4 * 2;
      float scales[ceil_div(8 * kCount, kWarpSize)];
#pragma unroll
      for (int i = 0; i < std::size(scales); ++i)
        scales[i] = x.at(group_.slice, min(first_token - own + kWarpSize * i + lane(), p_.m - 1));
      finish(sums, [&](int token) {
        return __shfl_sync(kAllLanes, scales[token / kWarpSize], token + own);
      });
    }

    if (row_ >= p_.n || first_token >= group_.end) return;
    const FloatView<void>& out = p_.out;
    const Places places = {out.index(group_.slice, first_token, p_.gate ? row_ / 2 : row_),
                           int(max(group_.begin - first_token, int64_t(0))),
                           int(min(group_.end - first_token, int64_t(8 * count)))};
    const int64_t offsets =
        p_.n | out.slice_stride | out.row_stride | reinterpret_cast<uintptr_t>(out.data) / 2;
    if (p_.gate || p_.residual.data || out.column_stride != 1 || out.dtype == Dtype::float32 ||
        offsets % 2 != 0) {
      write_singly(places, sums);
    } else if (out.dtype == Dtype::bfloat16) {
      write_pairs<Dtype::bfloat16>(places, sums);
    } else {
      write_pairs<Dtype::float16>(places, sums);
    }
  }

 private:
  template <class Float>
  using BitsOf = std::conditional_t<sizeof(Float) == 2, uint16_t, uint32_t>;

  // Tokens count from the lane's first. A group begins within the first fragment.
  struct Places {
    int64_t index;
    int begin, end;
  };

  // Calls `body` with a token, and its sums for the two rows.
  template <class Value, int kCount, class Body>
  static FP4_DEVICE void for_each_token(Value (&sums)[kCount][4], Body body) {
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i)
      body(i / 2 * 8 + i % 2, sums[i / 2][i % 2], sums[i / 2][2 + i % 2]);
  }

  // Calls `body` with whether a token is present, where it is in `data`, and its two values.
  template <class Element, class Value, int kCount, class Body>
  FP4_DEVICE void for_each_place(Element* data, const Places& places, Value (&sums)[kCount][4],
                                 Body body) const {
    Element* at = data + places.index;
    for_each_token(sums, [&](int token, Value& first, Value& second) {
      body(token < places.end && (token > 1 || token >= places.begin),
           at + token % 2 * p_.out.row_stride, first, second);
      if (token % 2) at += 8 * p_.out.row_stride;
    });
  }

  template <int kCount, class TokenScale>
  FP4_DEVICE void finish(float (&sums)[kCount][4], TokenScale token_scale) const {
    const Finisher finish_first = terms_[0].finisher(p_, correction_),
                   finish_second = terms_[1].finisher(p_, correction_);
    for_each_token(sums, [&](int token, float& first, float& second) {
      const float scale = token_scale(token);
      first = finish_first(first, scale), second = finish_second(second, scale);
    });
  }

  template <Dtype kDtype, int kCount>
  FP4_DEVICE void write_pairs(const Places& places, float (&sums)[kCount][4]) const {
    for_each_place(static_cast<uint16_t*>(p_.out.data), places, sums,
                   [](bool present, uint16_t* at, float first, float second) {
                     store_if<4>(present, at, round_two<kDtype>(first, second));
                   });
  }

  // Stores a run of kRun consecutive fragments in each iteration. Fully unrolled, this would be
  // most of a kernel's code.
  template <int kCount>
  FP4_DEVICE void write_singly(Places places, float (&sums)[kCount][4]) const {
    constexpr int kRun = kCount % 4 == 0 && kCount != 16 ? 4 : kCount % 2 == 0 ? 2 : 1;
#pragma unroll 1
    for (int first = 0; first < kCount && places.end > 0; first += kRun) {
      float run[kRun][4];
      pick<0, kCount>(sums, first, run);
      if (p_.gate)
        for_each_token(run,
                       [&](int, float& gate, float up) { gate = apply_gate(p_.gate, gate, up); });
      if (p_.residual.data) add_residual(places, run);
      if (p_.out.dtype == Dtype::bfloat16) {
        write_run<__nv_bfloat16>(places, run);
      } else if (p_.out.dtype == Dtype::float16) {
        write_run<__half>(places, run);
      } else {
        write_run<float>(places, run);
      }
      places = {places.index + 8 * kRun * p_.out.row_stride, 0, places.end - 8 * kRun};
    }
  }

  // Registers cannot be indexed, so this searches for the run that starts at `first`.
  template <int kLow, int kHigh, int kCount, int kRun>
  static FP4_DEVICE void pick(const float (&sums)[kCount][4], int first, float (&run)[kRun][4]) {
    constexpr int kMiddle = (kLow + kHigh) / kRun / 2 * kRun;
    if constexpr (kMiddle == kLow) {
#pragma unroll
      for (int i = 0; i < 4 * kRun; ++i) run[i / 4][i % 4] = sums[kLow + i / 4][i % 4];
      pin(run);
    } else if (first < kMiddle) {
      pick<kLow, kMiddle>(sums, first, run);
    } else {
      pick<kMiddle, kHigh>(sums, first, run);
    }
  }

  template <int kRun>
  FP4_DEVICE void add_residual(const Places& places, float (&run)[kRun][4]) const {
    if (p_.residual.dtype == Dtype::bfloat16) {
      add_residual<__nv_bfloat16>(places, run);
    } else if (p_.residual.dtype == Dtype::float16) {
      add_residual<__half>(places, run);
    } else {
      add_residual<float>(places, run);
    }
  }

  // Issues all the loads before the first addition waits for one.
  template <class In, int kRun>
  FP4_DEVICE void add_residual(const Places& places, float (&run)[kRun][4]) const {
    uint32_t bits[kRun][4] = {};
    for_each_place(static_cast<const In*>(p_.residual.data), places, bits,
                   [&](bool present, const In* at, uint32_t& first, uint32_t& second) {
                     load_if<sizeof(In)>(present, at, first);
                     load_if<sizeof(In)>(present && row_ + 1 < p_.n, at + 1, second);
                   });
#pragma unroll
    for (int i = 0; i < 4 * kRun; ++i)
      run[i / 4][i % 4] += float(bit_cast<In>(BitsOf<In>(bits[i / 4][i % 4])));
  }

  template <class Out, int kRun>
  FP4_DEVICE void write_run(const Places& places, float (&run)[kRun][4]) const {
    using Bits = BitsOf<Out>;
    const bool has_second = !p_.gate && row_ + 1 < p_.n;
    for_each_place(static_cast<Out*>(p_.out.data), places, run,
                   [&](bool present, Out* at, float first, float second) {
                     store_if<sizeof(Out)>(present, at, bit_cast<Bits>(Out(first)));
                     store_if<sizeof(Out)>(present && has_second, at + p_.out.column_stride,
                                           bit_cast<Bits>(Out(second)));
                   });
  }

  const Product& p_;
  Group group_;
  int64_t row_;
  float correction_;
  RowTerms terms_[2];
  float first_token_scale_;
};

}  // namespace fp4::cuda
