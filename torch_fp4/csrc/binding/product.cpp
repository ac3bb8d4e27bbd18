// The product ops, each of which becomes one `Product`.

#include "binding/product_checks.h"
#include "binding/routing.h"
#include "binding/views.h"

namespace fp4::binding {
namespace {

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
  product.gate = checked.gate;
  product.batch_invariant = is_batch_invariant();
  product.allows_fp8 = checked.allows_fp8;

  const int64_t blocks = product.k / block_size(product.format);
  product.x = view_operand(args.x, x_rows, call);
  product.x.scales = view_scales(checked.x_scales, blocks, call);
  product.x.global_scale = view_global_scale(args.x_global_scale, x_rows, call);
  product.w = view_operand(args.w, w_rows, call, checked.w_layout);
  product.w.scales = view_scales(checked.w_scales, blocks, call);
  product.w.global_scale = view_global_scale(args.w_global_scale, w_rows, call);
  product.bias = view_bias(args.bias, call);
  product.norm = view_norm(checked.norm, args.norm_weight, call);
  product.residual = view_residual(args.residual, call);
  if (args.offsets) {
    product.grouped = true;
    product.offsets = view_offsets(args.offsets, call);
    product.x.slice_stride = 0;
  }

  const auto in_place = view_output(out, x_rows);
  const Tensor staging =
      in_place ? Tensor() : Tensor::empty(out.sizes(), out.dtype(), out.device());
  product.out = in_place ? *in_place : *view_output(staging, x_rows);
  const std::initializer_list<const Tensor*> inputs = {
      &args.x,   &args.w, &args.w_scale, &args.x_scale, &args.w_global_scale, &args.x_global_scale,
      &args.bias};
  // A vendor's kernel changes with the shape, and its order of summation with it.
  if (!product.batch_invariant && take_route(product, inputs, out, streams)) return;
  call.run(product, streams);
  if (staging) out.copy_from(staging);
}

template <Op kOp>
void product(Stack stack) {
  const Arguments args(kOp, stack);
  const std::optional<ScalarType> out_dtype = stack.optional_dtype();
  const int64_t streams = is_plain(kOp) ? stack.integer() : 0;
  const String precision = stack.string();

  const Checked checked = check_product(args, streams, precision);
  const ScalarType dtype = check_result_dtype(args, out_dtype);

  Tensor out = Tensor::empty(checked.result_shape, dtype, args.x.device());
  multiply(args, checked, streams, out);
  stack.set_result(0, std::move(out));
}

template <Op kOp>
void product_out(Stack stack) {
  const Arguments args(kOp, stack);
  const Argument out{stack.tensor(), "out"};
  const int64_t streams = stack.integer();
  const String precision = stack.string();

  const Checked checked = check_product(args, streams, precision);
  check_out(out, args, checked.result_shape);
  multiply(args, checked, streams, out);
}

const Registration<product<Op::gemm>> kGemm("gemm");
const Registration<product<Op::gemv>> kGemv("gemv");
const Registration<product_out<Op::gemm>> kGemmOut("gemm.out");
const Registration<product_out<Op::gemv>> kGemvOut("gemv.out");
const Registration<product<Op::grouped_gemm>> kGroupedGemm("grouped_gemm");
const Registration<product<Op::swiglu>> kSwiglu("swiglu");
const Registration<product<Op::grouped_swiglu>> kGroupedSwiglu("grouped_swiglu");
const Registration<product<Op::norm_gemm>> kNormGemm("norm_gemm");
const Registration<product<Op::norm_swiglu>> kNormSwiglu("norm_swiglu");
const Registration<product<Op::gemm_add>> kGemmAdd("gemm_add");

}  // namespace
}  // namespace fp4::binding
