// The arguments of the product ops, and their checks. torch_fp4/_checks/product.py is their twin.
#pragma once

#include "binding/checks.h"

namespace fp4::binding {

enum class Op {
  gemm,
  gemv,
  grouped_gemm,
  swiglu,
  grouped_swiglu,
  norm_gemm,
  norm_swiglu,
  gemm_add
};

constexpr bool is_grouped(Op op) { return op == Op::grouped_gemm || op == Op::grouped_swiglu; }
constexpr bool is_gated(Op op) {
  return op == Op::swiglu || op == Op::grouped_swiglu || op == Op::norm_swiglu;
}
constexpr bool is_normed(Op op) { return op == Op::norm_gemm || op == Op::norm_swiglu; }
// Only these take every kind of x, layouts and streams.
constexpr bool is_plain(Op op) { return op == Op::gemm || op == Op::gemv; }

struct GateArguments {
  bool interleaved;
  double alpha;
  std::optional<double> limit;
  double up_shift;
};

// What the schemas have before `out_dtype` or `out`, in their order. An op that lacks an argument
// counts as having left it out.
struct Arguments {
  Arguments(Op op, Stack& stack);

  Op op;
  Argument x, w, w_scale, offsets, norm_weight, residual, x_scale, w_global_scale, x_global_scale,
      bias;
  String format;
  bool quantize_x = false;
  String w_layout, w_scale_layout, x_scale_layout;
  double eps = 0, norm_shift = 0;
  std::optional<GateArguments> gate;
};

// What checking the arguments finds out.
struct Checked {
  Format format;
  CodeLayout w_layout;
  Scales w_scales, x_scales;
  Gate gate;
  Norm norm;  // without its weight
  Shape result_shape;
  bool allows_fp8;
};

// Whether the precision is "fp8".
bool allows_fp8(const String& precision);

void check_bias(const Argument& bias, Dims w_rows);
Gate check_gate(const GateArguments& gate, const Argument& w);
void check_floats(const Argument& tensor, const Shape& shape);

Checked check_product(const Arguments& args, int64_t streams, const String& precision);
ScalarType check_result_dtype(const Arguments& args, std::optional<ScalarType> out_dtype);
void check_out(const Argument& out, const Arguments& args, const Shape& result_shape);

}  // namespace fp4::binding
