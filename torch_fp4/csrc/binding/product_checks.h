// The arguments of the product ops, and their checks. torch_fp4/_checks/product.py is their twin.
#pragma once

#include "binding/checks.h"

namespace fp4::binding {

enum class Op { gemm, gemv, grouped_gemm, swiglu, grouped_swiglu };

constexpr bool is_grouped(Op op) { return op == Op::grouped_gemm || op == Op::grouped_swiglu; }
constexpr bool is_gated(Op op) { return op == Op::swiglu || op == Op::grouped_swiglu; }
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
  Argument x, w, w_scale, offsets, x_scale, w_global_scale, x_global_scale, bias;
  String format;
  bool quantize_x = false;
  String w_layout, w_scale_layout, x_scale_layout;
  std::optional<GateArguments> gate;
};

// What checking the arguments finds out.
struct Checked {
  Format format;
  CodeLayout w_layout;
  Scales w_scales, x_scales;
  Gate gate;
  Shape result_shape;
};

Checked check_product(const Arguments& args, int64_t streams);
void check_out(const Argument& out, const Arguments& args, const Shape& result_shape);

}  // namespace fp4::binding
