// The arguments of one of an expert layer's two projections (gate and up, or down), and the
// epilogue that their kernels share.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/experts/routing.cuh"

namespace fp4::cuda {

// MXFP4 is unpacked only to bfloat16, and multiplies float16 tokens as the sum of two such parts.
template <Format kFormat, Dtype kDtype>
constexpr Dtype kExpertsOperands = kFormat == Format::nvfp4 ? kDtype : Dtype::bfloat16;
template <Format kFormat, Dtype kDtype>
constexpr int kExpertsParts = kExpertsOperands<kFormat, kDtype> == kDtype ? 1 : 2;

// The type as which `to_word_order` must see x. Of a value with one part it only moves the bits.
template <Format kFormat, Dtype kDtype>
constexpr Dtype kExpertsSplitAs = kExpertsParts<kFormat, kDtype> == 1 ? Dtype::bfloat16 : kDtype;

// `p.out` has a row for each assignment, and so has `p.x` in the down projection. In the first
// projection `p.x` has a row for each token, and the kernel gathers them.
struct Projection {
  Projection(const Product& p, Activation activation, const Routing& routing)
      : activation(activation),
        row_shift(p.gate.rows == GateRows::halves),
        next_row(p.stored_row(1)),
        routing(routing),
        p(p) {}

  FP4_INLINE bool is_first() const { return activation != Activation::none; }
  // The same as Product::stored_row, for an even row.
  FP4_INLINE uint32_t stored_row(uint32_t row) const { return row >> row_shift; }

  Activation activation;
  uint32_t row_shift, next_row;  // from an even row to its neighbour, in stored rows
  Routing routing;
  Product p;
};

// The global scales and biases of two neighbouring weight rows. It does the work of two `RowTerms`
// in a fifth of their instructions, which matters when k is short.
class PairTerms {
 public:
  // Nothing waits for the loads before `finisher`.
  FP4_DEVICE void load(const Projection& in, uint32_t expert, uint32_t first_row, bool wanted) {
    const Product& p = in.p;
    const GlobalScale& scale = p.w.global_scale;
    const auto index = [&](int64_t slice_stride, int64_t row_stride, int member) {
      return expert * uint32_t(slice_stride) +
             (in.stored_row(first_row) + member * in.next_row) * uint32_t(row_stride);
    };
#pragma unroll
    for (int i = 0; i < 2; ++i)
      load_if<4>(wanted && scale.data, scale.data + index(scale.slice_stride, scale.row_stride, i),
                 scales_[i]);
    if (!p.bias.data) return;
    const auto load_biases = [&](const auto* data) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        load_if<sizeof(*data)>(wanted, data + index(p.bias.slice_stride, p.bias.column_stride, i),
                               biases_[i]);
    };
    if (p.bias.dtype == Dtype::float32) return load_biases(static_cast<const float*>(p.bias.data));
    load_biases(static_cast<const uint16_t*>(p.bias.data));
  }

  FP4_DEVICE Finisher finisher(const Product& p, int member, float correction) const {
    return {__uint_as_float(materialize(scales_[member])) * correction,
            p.bias.data ? float_from_bits(materialize(biases_[member]), p.bias.dtype) : 0};
  }

 private:
  static constexpr uint32_t kOne = 0x3F800000;

  uint32_t scales_[2] = {kOne, kOne}, biases_[2] = {};
};

// Both GELUs have no clamp. Written with a sigmoid, the approximate one is as cheap as SwiGLU.
FP4_DEVICE float gelu_tanh(float x) {
  return __fdividef(x, 1 + __expf(-x * fmaf(0.0713548162726f * x, x, 1.59576912161f)));
}
FP4_DEVICE float gelu(float x) { return 0.5f * x * (1 + erff(x * 0.707106781187f)); }

// The comparison lets a NaN through.
FP4_DEVICE float squared_relu(float x) { return x < 0 ? 0 : x * x; }

// Calls `body` with a function `store(present, address, first, second)`, which applies the
// activation to the results of two neighbouring weight rows and stores its output.
template <Dtype kDtype, class Body>
FP4_DEVICE void with_activation(const Projection& in, Body body) {
  const auto for_both = [&](auto function) {
    body([&](bool present, void* at, float first, float second) {
      store_if<4>(present, at, round_two<kDtype>(function(first), function(second)));
    });
  };
  const auto gated = [&](auto function) {
    body([&](bool present, void* at, float gate, float up) {
      store_if<2>(present, at, round_two<kDtype>(function(gate, up), 0));
    });
  };
  if (in.activation == Activation::none) {
    for_both([](float x) { return x; });
  } else if (in.activation == Activation::swiglu) {
    gated([&](float gate, float up) { return apply_gate(in.p.gate, gate, up); });
  } else if (in.activation == Activation::geglu_tanh) {
    gated([](float gate, float up) { return gelu_tanh(gate) * up; });
  } else if (in.activation == Activation::geglu) {
    gated([](float gate, float up) { return gelu(gate) * up; });
  } else {
    for_both([](float x) { return squared_relu(x); });
  }
}

// Finishes a lane's two weight rows. sums[i] is mma's fragment for the i-th eight tokens.
// `place(token, present)` gives the address in `out` for the lane's tokens 0, 1, 8, 9 and so on.
template <Dtype kDtype, int kCount, class Place>
FP4_DEVICE void activate_and_store(const Projection& in, const PairTerms& terms, float correction,
                                   const float (&sums)[kCount][4], Place place) {
  const Finisher first = terms.finisher(in.p, 0, correction),
                 second = terms.finisher(in.p, 1, correction);
  with_activation<kDtype>(in, [&](auto store) {
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      bool present;
      void* at = place(i / 2 * 8 + i % 2, present);
      store(present, at, fmaf(sums[i / 2][i % 2], first.scale, first.bias),
            fmaf(sums[i / 2][2 + i % 2], second.scale, second.bias));
    }
  });
}

// The address, in the first row of `out`, of the results of the even weight row `row` and the next.
FP4_DEVICE uint8_t* result_column(const Product& p, int row) {
  return static_cast<uint8_t*>(p.out.data) + uint32_t(p.gate ? row : 2 * row);
}

}  // namespace fp4::cuda
