// A whole layer of experts, as the binding hands it to a back end that has kernels for one.
#pragma once

#include "core/problem.h"

namespace fp4 {

// What follows a projection. The first three have a gate.
enum class Activation : uint8_t { swiglu, geglu, geglu_tanh, relu2, none };

// The router's choices, contiguous. An assignment is one of a token's `top_k` choices, and is
// numbered token * top_k + choice.
struct Assignments {
  const void* experts = nullptr;  // any value outside the stack names no expert
  bool is_int64 = false;
  const void* weights = nullptr;
  Dtype weight_dtype = Dtype::float32;
};

// out[t] is the sum over a token's assignments, in a fixed order and in float32, of
// weight * down(activation(gate_up(x[t]))). Each projection's result is rounded to x's type.
// No size is zero.
struct ExpertLayer {
  int64_t tokens = 0, top_k = 0;
  Operand x;
  Assignments assignments;
  Product gate_up, down;  // with a slice for each expert, and with no x, m or out
  Activation activation = Activation::swiglu;
  FloatView<void> out;  // contiguous
  bool batch_invariant = false;
  bool allows_fp8 = false;  // in both projections, as in `Product`

  constexpr int64_t experts() const { return down.slices; }
  constexpr int64_t hidden_size() const { return down.n; }
  constexpr int64_t intermediate_size() const { return down.k; }
};

}  // namespace fp4
