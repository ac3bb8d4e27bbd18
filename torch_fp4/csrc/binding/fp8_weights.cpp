// fp4::_multiply_fp8, the private op of the layers that hold a checkpoint's FP8 weight. It returns
// None where the back end has no kernel for the product.

#include "binding/product_checks.h"
#include "binding/views.h"

namespace fp4::binding {
namespace {

void multiply_fp8(Stack stack) {
  const Argument x{stack.tensor(), "x"}, w{stack.tensor(), "weight"};
  const Argument row_scale{stack.optional_tensor(), "weight_scale"},
      tile_scale{stack.optional_tensor(), "weight_scale"},
      block_scale{stack.optional_tensor(), "weight_scale"};
  const Argument bias{stack.optional_tensor(), "bias"};

  check_same_device(x, {&w, &row_scale, &tile_scale, &block_scale, &bias});
  check_float("x", x.dtype());
  if (x.dim() == 0 || w.dim() != 2) refuse("x must have columns, and weight two dimensions");
  const int64_t n = w.sizes()[0], k = x.columns();
  constexpr int kSide = TileScales::kSide, kBlock = block_size(Format::mxfp4);
  check_array(w, {n, k}, ScalarType::uint8);
  check_array(row_scale, {row_scale && row_scale.numel() == 1 ? 1 : n}, ScalarType::float32);
  check_array(tile_scale, {ceil_div(n, kSide), ceil_div(k, kSide)}, ScalarType::float32);
  check_array(block_scale, {n, ceil_div(k, kBlock)}, ScalarType::uint8);
  check_bias(bias, w.leading_sizes());
  if (x.numel() == 0 || n == 0 || k % kBlock != 0) return stack.set_optional_result(0, {});

  Call call(x.device());
  Tensor out = Tensor::empty(Shape(x.leading_sizes(), {n}), x.dtype(), x.device());
  const Rows tokens = {x.leading_sizes(), 0}, rows = {w.leading_sizes(), 0};
  Product p;
  p.format = Format::mxfp4;
  p.slices = 1, p.m = tokens.per_slice(), p.n = n, p.k = k;
  p.x = view_operand(x, tokens, call);
  p.w = view_operand(w, rows, call);
  p.w.dtype = Dtype::e4m3;
  p.w.scales = view_scales({block_scale, ScaleLayout::row, rows}, k / kBlock, call);
  p.w.global_scale = view_global_scale(row_scale, rows, call);
  if (tile_scale)
    p.w_tile_scales = {reinterpret_cast<const float*>(view_contiguous(tile_scale, call)),
                       tile_scale.columns()};
  p.bias = view_bias(bias, call);
  p.out = *view_output(out, tokens);
  stack.set_optional_result(0, call.try_with_fp8_weights(p) ? std::move(out) : Tensor());
}

const Registration<multiply_fp8> kMultiplyFp8("_multiply_fp8");

}  // namespace
}  // namespace fp4::binding
