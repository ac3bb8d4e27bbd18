#include "binding/product_checks.h"

#include <cfloat>
#include <cmath>

#include "binding/overlap.h"

namespace fp4::binding {
namespace {

void check_kind_of_x(const Arguments& args) {
  const ScalarType dtype = args.x.dtype();
  if (!is_float(dtype) && !is_codes(dtype) && dtype != ScalarType::float8_e4m3fn)
    refuse("x must be bfloat16, float16, float32, float8_e4m3fn, uint8 or float4_e2m1fn_x2, got ",
           dtype);
  if (is_codes(dtype) && !args.x_scale)
    refuse("x_scale must be given with packed x, got None with ", dtype, " x");
  if (!is_codes(dtype) && args.x_scale)
    refuse("x_scale must be None unless x is packed, got a tensor with ", dtype, " x");
  if (!is_float(dtype) && args.quantize_x)
    refuse("quantize_x must be False unless x is bfloat16, float16 or float32, got True with ",
           dtype, " x");
  if (is_float(dtype) && !args.quantize_x && args.x_global_scale)
    refuse("x_global_scale must be None for ", dtype, " x without quantize_x, got a tensor");
}

void check_shapes(Op op, const Argument& x, const Argument& w) {
  const bool stacked = w.dim() == 3;
  if (is_plain(op) ? !stacked && w.dim() != 2 : w.dim() != (is_grouped(op) ? 3 : 2))
    refuse("w must have shape ",
           op == Op::grouped_swiglu ? "[E, 2N, K/2]"
           : op == Op::grouped_gemm ? "[E, N, K/2]"
           : is_gated(op)           ? "[2N, K/2]"
           : is_plain(op)           ? "[N, K/2] or [L, N, K/2]"
                                    : "[N, K/2]",
           ", got shape ", w.sizes());

  const auto expect = [&](const char* pattern, bool fits) {
    if (!fits)
      refuse("x must have shape ", pattern, " to match w of shape ", w.sizes(), ", got shape ",
             x.sizes());
  };
  if (is_grouped(op)) {
    expect("[T, K]", x.dim() == 2);
  } else if (!stacked) {
    op == Op::gemv ? expect("[K]", x.dim() == 1) : expect("[..., K]", x.dim() >= 1);
  } else {
    expect(op == Op::gemv ? "[L, K]" : "[L, M, K]",
           x.dim() == (op == Op::gemv ? 2 : 3) && x.sizes()[0] == w.sizes()[0]);
  }
  const int64_t columns = is_codes(x.dtype()) ? w.columns() : 2 * w.columns();
  if (x.columns() != columns)
    refuse("x must have ", columns, " columns to match w of shape ", w.sizes(), ", got shape ",
           x.sizes());
}

void check_offsets(const Argument& offsets, const Argument& w) {
  if (offsets.dtype() != ScalarType::int32) refuse("offsets must be int32, got ", offsets.dtype());
  if (Shape(w.sizes().first(1)) != offsets.sizes())
    refuse("offsets must have shape ", w.sizes().first(1), " to match w of shape ", w.sizes(),
           ", got shape ", offsets.sizes());
}

// Python prints no sign on a NaN.
double printable(double value) { return std::isnan(value) ? std::fabs(value) : value; }

float finite_float(const char* name, double value) {
  if (!(std::fabs(value) <= FLT_MAX))
    refuse(name, " must be finite in float32, got ", printable(value));
  return float(value);
}

Norm check_norm(const Arguments& args) {
  check_floats(args.norm_weight, Shape(args.x.sizes().last(1)));
  const float eps = finite_float("eps", args.eps);
  if (args.eps < 0) refuse("eps must be 0 or more, got ", args.eps);
  return {.eps = eps, .shift = finite_float("norm_shift", args.norm_shift)};
}

}  // namespace

bool allows_fp8(const String& precision) {
  const std::string_view name = precision.view();
  if (name == "exact") return false;
  if (name == "fp8") return true;
  refuse("precision must be 'exact' or 'fp8', got '", name, "'");
}

void check_bias(const Argument& bias, Dims w_rows) {
  if (!bias) return;
  if (!is_any_float(bias.dtype()))
    refuse(bias.name, " must have a float dtype, got ", bias.dtype());
  if (Shape(w_rows.last(1)) == bias.sizes() || Shape(w_rows) == bias.sizes()) return;
  refuse(bias.name, " must have shape ", w_rows.last(1),
         w_rows.size() == 2 ? concatenate(" or ", w_rows) : "", ", got shape ", bias.sizes());
}

Gate check_gate(const GateArguments& gate, const Argument& w) {
  if (w.leading_sizes().back() % 2 != 0)
    refuse("w must have an even number of rows, a gate and an up for each result, got shape ",
           w.sizes());
  const float alpha = finite_float("alpha", gate.alpha);
  const double limit = gate.limit.value_or(INFINITY);
  if (!(limit > 0)) refuse("limit must be above 0 or None, got ", printable(limit));
  return {gate.interleaved ? GateRows::interleaved : GateRows::halves, alpha,
          limit > FLT_MAX ? INFINITY : float(limit), finite_float("up_shift", gate.up_shift)};
}

void check_floats(const Argument& tensor, const Shape& shape) {
  check_float(tensor.name, tensor.dtype());
  if (shape != tensor.sizes())
    refuse(tensor.name, " must have shape ", shape, ", got shape ", tensor.sizes());
}

Arguments::Arguments(Op op, Stack& stack)
    : op(op),
      x{stack.tensor(), "x"},
      w{stack.tensor(), "w"},
      w_scale{stack.tensor(), "w_scale"},
      offsets{is_grouped(op) ? stack.tensor() : Tensor(), "offsets"},
      norm_weight{is_normed(op) ? stack.tensor() : Tensor(), "norm_weight"},
      residual{op == Op::gemm_add ? stack.tensor() : Tensor(), "residual"},
      x_scale{is_plain(op) ? stack.optional_tensor() : Tensor(), "x_scale"},
      w_global_scale{stack.optional_tensor(), "w_global_scale"},
      x_global_scale{is_plain(op) ? stack.optional_tensor() : Tensor(), "x_global_scale"},
      bias{stack.optional_tensor(), "bias"},
      format(stack.optional_string()) {
  if (is_plain(op)) {
    quantize_x = stack.boolean();
    w_layout = stack.string();
    w_scale_layout = stack.string();
    x_scale_layout = stack.string();
  }
  if (is_normed(op)) eps = stack.real(), norm_shift = stack.real();
  if (is_gated(op)) gate = {stack.boolean(), stack.real(), stack.optional_real(), stack.real()};
}

Checked check_product(const Arguments& args, int64_t streams, const String& precision) {
  const Argument &x = args.x, &w = args.w;
  check_same_device(
      x, {&w, &args.w_scale, &args.x_scale, &args.w_global_scale, &args.x_global_scale, &args.bias,
          &args.offsets, &args.norm_weight, &args.residual});
  check_codes(w);
  is_plain(args.op) ? check_kind_of_x(args) : check_float("x", x.dtype());
  check_shapes(args.op, x, w);

  const size_t slice_dims = w.dim() - 2;
  const int64_t n = w.sizes()[slice_dims], k = 2 * w.columns();
  const CodeLayout w_layout = parse_code_layout("w_layout", args.w_layout);
  if (w_layout == CodeLayout::aiter && (n % 16 != 0 || k % 64 != 0))
    refuse("w must have N a multiple of 16 and K of 64 in the 'aiter' layout, got N = ", n,
           " and K = ", k);
  const Scales w_scales{args.w_scale, parse_scale_layout("w_scale_layout", args.w_scale_layout),
                        Rows{w.leading_sizes(), slice_dims}};
  const Scales x_scales{args.x_scale, parse_scale_layout("x_scale_layout", args.x_scale_layout),
                        Rows{x.leading_sizes(), args.offsets ? 0 : slice_dims}};
  const Format format = check_scales(args.format, w, {w_scales, x_scales});

  check_global_scale(args.w_global_scale, w.leading_sizes());
  check_global_scale(args.x_global_scale, x.leading_sizes());
  check_bias(args.bias, w.leading_sizes());
  if (streams < 0) refuse("streams must be 0 or more, got ", streams);
  if (args.offsets) check_offsets(args.offsets, w);
  const Gate gate = args.gate ? check_gate(*args.gate, w) : Gate();
  const Norm norm = args.norm_weight ? check_norm(args) : Norm();
  const Shape result_shape(x.leading_sizes(), {gate ? n / 2 : n});
  if (args.residual) check_floats(args.residual, result_shape);
  return {format, w_layout, w_scales, x_scales, gate, norm, result_shape, allows_fp8(precision)};
}

ScalarType check_result_dtype(const Arguments& args, std::optional<ScalarType> out_dtype) {
  ScalarType dtype = is_float(args.x.dtype()) ? args.x.dtype() : ScalarType::bfloat16;
  if (args.residual && args.residual.dtype() != dtype) dtype = ScalarType::float32;
  dtype = out_dtype.value_or(dtype);
  check_float("out_dtype", dtype);
  return dtype;
}

void check_out(const Argument& out, const Arguments& args, const Shape& result_shape) {
  check_same_device(args.x, {&out});
  check_floats(out, result_shape);
  if (may_overlap_itself(out))
    refuse("out must not overlap itself, got shape ", out.sizes(), " with strides ", out.strides());
  for (const Argument* input : {&args.x, &args.w, &args.w_scale, &args.x_scale,
                                &args.w_global_scale, &args.x_global_scale, &args.bias}) {
    if (*input && may_overlap(out, *input))
      refuse("out must not overlap an input, got one that shares memory with ", input->name);
  }
}

}  // namespace fp4::binding
