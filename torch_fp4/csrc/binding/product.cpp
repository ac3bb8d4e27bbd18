// fp4::gemm, fp4::gemv and their .out forms. gemv differs only in the shapes that it takes.

#include "binding/overlap.h"
#include "binding/routing.h"
#include "binding/views.h"

namespace fp4::binding {
namespace {

enum class Op { gemm, gemv };

// What all four schemas begin with.
struct Arguments {
  explicit Arguments(Stack& stack)
      : x{stack.tensor(), "x"},
        w{stack.tensor(), "w"},
        w_scale{stack.tensor(), "w_scale"},
        x_scale{stack.optional_tensor(), "x_scale"},
        w_global_scale{stack.optional_tensor(), "w_global_scale"},
        x_global_scale{stack.optional_tensor(), "x_global_scale"},
        bias{stack.optional_tensor(), "bias"},
        format(stack.optional_string()),
        quantize_x(stack.boolean()),
        w_layout(stack.string()),
        w_scale_layout(stack.string()),
        x_scale_layout(stack.string()) {}

  Argument x, w, w_scale, x_scale, w_global_scale, x_global_scale, bias;
  String format;
  bool quantize_x;
  String w_layout, w_scale_layout, x_scale_layout;
};

// What checking the arguments finds out.
struct Checked {
  Format format;
  CodeLayout w_layout;
  Scales w_scales, x_scales;
  Shape result_shape;
};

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
  if (w.dim() != 2 && w.dim() != 3)
    refuse("w must have shape [N, K/2] or [L, N, K/2], got shape ", w.sizes());
  const bool batched = w.dim() == 3;
  const size_t slice_and_k_dims = w.dim() - 1;
  const bool dim_fits = op == Op::gemv ? x.dim() == slice_and_k_dims
                        : batched      ? x.dim() == 3
                                       : x.dim() >= 1;
  if (!dim_fits || (batched && x.sizes()[0] != w.sizes()[0])) {
    const char* expected = op == Op::gemv ? (batched ? "[L, K]" : "[K]")  //
                                          : (batched ? "[L, M, K]" : "[..., K]");
    refuse("x must have shape ", expected, " to match w of shape ", w.sizes(), ", got shape ",
           x.sizes());
  }
  const int64_t columns = is_codes(x.dtype()) ? w.columns() : 2 * w.columns();
  if (x.columns() != columns)
    refuse("x must have ", columns, " columns to match w of shape ", w.sizes(), ", got shape ",
           x.sizes());
}

void check_bias(const Argument& bias, Dims w_rows) {
  if (!bias) return;
  if (!is_any_float(bias.dtype())) refuse("bias must have a float dtype, got ", bias.dtype());
  if (Shape(w_rows.last(1)) == bias.sizes() || Shape(w_rows) == bias.sizes()) return;
  refuse("bias must have shape ", w_rows.last(1),
         w_rows.size() == 2 ? concatenate(" or ", w_rows) : "", ", got shape ", bias.sizes());
}

Checked check_product(Op op, const Arguments& args, int64_t streams) {
  const Argument &x = args.x, &w = args.w;
  check_same_device(x, {&w, &args.w_scale, &args.x_scale, &args.w_global_scale,
                        &args.x_global_scale, &args.bias});
  check_codes(w);
  check_kind_of_x(args);
  check_shapes(op, x, w);

  const size_t slice_dims = w.dim() - 2;
  const int64_t n = w.sizes()[slice_dims], k = 2 * w.columns();
  const CodeLayout w_layout = parse_code_layout("w_layout", args.w_layout);
  if (w_layout == CodeLayout::aiter && (n % 16 != 0 || k % 64 != 0))
    refuse("w must have N a multiple of 16 and K of 64 in the 'aiter' layout, got N = ", n,
           " and K = ", k);
  const Scales w_scales{args.w_scale, parse_scale_layout("w_scale_layout", args.w_scale_layout),
                        Rows{w.leading_sizes(), slice_dims}};
  const Scales x_scales{args.x_scale, parse_scale_layout("x_scale_layout", args.x_scale_layout),
                        Rows{x.leading_sizes(), slice_dims}};
  const Format format = check_scales(args.format, w, {w_scales, x_scales});

  check_global_scale(args.w_global_scale, w.leading_sizes());
  check_global_scale(args.x_global_scale, x.leading_sizes());
  check_bias(args.bias, w.leading_sizes());
  if (streams < 0) refuse("streams must be 0 or more, got ", streams);
  return {format, w_layout, w_scales, x_scales, Shape(x.leading_sizes(), {n})};
}

void check_out(const Argument& out, const Arguments& args, const Shape& result_shape) {
  check_same_device(args.x, {&out});
  check_float("out", out.dtype());
  if (result_shape != out.sizes())
    refuse("out must have shape ", result_shape, ", got shape ", out.sizes());
  if (may_overlap_itself(out))
    refuse("out must not overlap itself, got shape ", out.sizes(), " with strides ", out.strides());
  for (const Argument* input : {&args.x, &args.w, &args.w_scale, &args.x_scale,
                                &args.w_global_scale, &args.x_global_scale, &args.bias}) {
    if (*input && may_overlap(out, *input))
      refuse("out must not overlap an input, got one that shares memory with ", input->name);
  }
}

void multiply(const Arguments& args, const Checked& checked, int64_t streams, const Tensor& out) {
  if (out.numel() == 0) return;
  Call call(out.device());
  const Rows x_rows = checked.x_scales.rows, w_rows = checked.w_scales.rows;

  Product product;
  product.format = checked.format;
  product.slices = w_rows.slices();
  product.m = x_rows.per_slice();
  product.n = w_rows.per_slice();
  product.k = 2 * args.w.columns();
  product.quantize_x = args.quantize_x;

  const int64_t blocks = product.k / block_size(product.format);
  product.x = view_operand(args.x, x_rows, call);
  product.x.scales = view_scales(checked.x_scales, blocks, call);
  product.x.global_scale = view_global_scale(args.x_global_scale, x_rows, call);
  product.w = view_operand(args.w, w_rows, call, checked.w_layout);
  product.w.scales = view_scales(checked.w_scales, blocks, call);
  product.w.global_scale = view_global_scale(args.w_global_scale, w_rows, call);
  product.bias = view_bias(args.bias, call);

  const auto in_place = view_output(out, x_rows);
  const Tensor staging =
      in_place ? Tensor() : Tensor::empty(out.sizes(), out.dtype(), out.device());
  product.out = in_place ? *in_place : *view_output(staging, x_rows);
  const std::initializer_list<const Tensor*> inputs = {
      &args.x,   &args.w, &args.w_scale, &args.x_scale, &args.w_global_scale, &args.x_global_scale,
      &args.bias};
  if (take_route(product, inputs, out, streams)) return;
  call.run(product, streams);
  if (staging) out.copy_from(staging);
}

template <Op kOp>
void product(Stack stack) {
  const Arguments args(stack);
  const std::optional<ScalarType> out_dtype = stack.optional_dtype();
  const int64_t streams = stack.integer();

  const Checked checked = check_product(kOp, args, streams);
  const ScalarType dtype =
      out_dtype.value_or(is_float(args.x.dtype()) ? args.x.dtype() : ScalarType::bfloat16);
  check_float("out_dtype", dtype);

  Tensor out = Tensor::empty(checked.result_shape, dtype, args.x.device());
  multiply(args, checked, streams, out);
  stack.set_result(0, std::move(out));
}

template <Op kOp>
void product_out(Stack stack) {
  const Arguments args(stack);
  const Argument out{stack.tensor(), "out"};
  const int64_t streams = stack.integer();

  const Checked checked = check_product(kOp, args, streams);
  check_out(out, args, checked.result_shape);
  multiply(args, checked, streams, out);
}

const Registration<product<Op::gemm>> kGemm("gemm");
const Registration<product<Op::gemv>> kGemv("gemv");
const Registration<product_out<Op::gemm>> kGemmOut("gemm.out");
const Registration<product_out<Op::gemv>> kGemvOut("gemv.out");

}  // namespace
}  // namespace fp4::binding
