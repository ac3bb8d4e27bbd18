// fp4::quantize and fp4::dequantize.

#include "binding/views.h"

namespace fp4::binding {
namespace {

// A slice is the last two dimensions, or the only one.
Rows rows_of(const Tensor& tensor) {
  return {tensor.leading_sizes(), tensor.dim() > 2 ? tensor.dim() - 2 : 0};
}

Shape scale_shape(Rows rows, int64_t blocks, ScaleLayout layout) {
  if (layout == ScaleLayout::row) return Shape(rows.sizes, {blocks});
  return Shape(rows.sizes.first(rows.slice_dims),
               {padded_scale_rows(layout, rows.per_slice()), padded_scale_columns(layout, blocks)});
}

void quantize(Stack stack) {
  const Argument x{stack.tensor(), "x"};
  const String format_name = stack.string();
  const Argument global_scale{stack.optional_tensor(), "global_scale"};
  const String rule_name = stack.optional_string();
  const String layout_name = stack.string();

  check_same_device(x, {&global_scale});
  check_float("x", x.dtype());
  check_not_scalar(x);
  const Format format = parse_format(format_name);
  const Rule rule = parse_rule(rule_name, format);
  const ScaleLayout layout = parse_scale_layout("scale_layout", layout_name);
  check_layout_serves("scale", layout, format);
  const int64_t k = x.columns(), blocks = k / block_size(format);
  check_whole_blocks(x, k, format);
  const Rows rows = rows_of(x);
  check_global_scale(global_scale, rows.sizes);

  Tensor codes = Tensor::empty(Shape(rows.sizes, {k / 2}), ScalarType::uint8, x.device());
  Tensor scale = Tensor::empty(scale_shape(rows, blocks, layout), ScalarType::uint8, x.device());
  if (codes.numel() != 0) {
    Call call(x.device());
    Operand source = view_operand(x, rows, call);
    source.global_scale = view_global_scale(global_scale, rows, call);
    call.run(Quantization{format, rule, rows.slices(), rows.per_slice(), k, source,
                          codes.mutable_data(),
                          contiguous_scales(scale.mutable_data(), layout, rows, blocks)});
  }
  stack.set_result(0, std::move(codes));
  stack.set_result(1, std::move(scale));
}

void dequantize(Stack stack) {
  const Argument codes{stack.tensor(), "codes"};
  const Argument scale{stack.tensor(), "scale"};
  const Argument global_scale{stack.optional_tensor(), "global_scale"};
  const String format_name = stack.optional_string();
  const String layout_name = stack.string();
  const ScalarType dtype = stack.optional_dtype().value_or(ScalarType::float32);

  check_same_device(codes, {&scale, &global_scale});
  check_codes(codes);
  check_not_scalar(codes);
  const Rows rows = rows_of(codes);
  const Scales scales{scale, parse_scale_layout("scale_layout", layout_name), rows};
  const Format format = check_scales(format_name, codes, {scales});
  check_global_scale(global_scale, rows.sizes);
  check_float("dtype", dtype);

  const int64_t k = 2 * codes.columns();
  Tensor out = Tensor::empty(Shape(rows.sizes, {k}), dtype, codes.device());
  if (out.numel() != 0) {
    Call call(codes.device());
    Operand source = view_operand(codes, rows, call);
    source.scales = view_scales(scales, k / block_size(format), call);
    source.global_scale = view_global_scale(global_scale, rows, call);
    call.run(Dequantization{format, rows.slices(), rows.per_slice(), k, source, out.mutable_data(),
                            element_type(dtype)});
  }
  stack.set_result(0, std::move(out));
}

const Registration<quantize> kQuantize("quantize");
const Registration<dequantize> kDequantize("dequantize");

}  // namespace
}  // namespace fp4::binding
