#include "binding/views.h"

namespace fp4::binding {
namespace {

struct RowStrides {
  int64_t slice = 0, row = 0;
};

// The one stride that steps through dimensions [begin, end) of `tensor`, broadcast to `sizes`.
std::optional<int64_t> merge_dims(const Tensor& tensor, Dims sizes, size_t begin, size_t end) {
  int64_t merged = 0, inner_count = 1;
  for (size_t d = end; d-- > begin;) {
    if (sizes[d] == 1) continue;  // never stepped along, so its stride may be anything
    const int64_t stride = tensor.sizes()[d] == 1 ? 0 : tensor.strides()[d];
    if (inner_count == 1) merged = stride;
    if (stride != merged * inner_count) return std::nullopt;
    inner_count *= sizes[d];
  }
  return merged;
}

// In elements.
std::optional<RowStrides> row_strides(const Tensor& tensor, Rows rows) {
  const auto slice = merge_dims(tensor, rows.sizes, 0, rows.slice_dims);
  const auto row = merge_dims(tensor, rows.sizes, rows.slice_dims, rows.sizes.size());
  if (!slice || !row) return std::nullopt;
  return RowStrides{*slice, *row};
}

int64_t column_stride(const Tensor& tensor) {
  return tensor.columns() == 1 ? 1 : tensor.strides().back();
}

const Tensor& converted_copy(const Tensor& source, Dims sizes, ScalarType dtype, Call& call) {
  const Tensor& copy = call.temporary(sizes, dtype);
  copy.copy_from(source);
  return copy;
}

const Tensor& contiguous_copy(const Tensor& source, Call& call) {
  if (source.element_bytes() == 1)
    return converted_copy(source.view_as_bytes(), source.sizes(), ScalarType::uint8, call);
  return converted_copy(source, source.sizes(), source.dtype(), call);
}

struct DenseRows {
  const uint8_t* data = nullptr;
  RowStrides stride_bytes;
};

// Evenly spaced rows of adjacent elements, each starting at a multiple of `alignment` bytes.
DenseRows dense_rows(const Tensor& tensor, Rows rows, int alignment, Call& call) {
  if (tensor.numel() == 0) return {};
  if (const auto strides = row_strides(tensor, rows); strides && column_stride(tensor) == 1) {
    const int64_t bytes = tensor.element_bytes();
    const DenseRows view{tensor.data(), {strides->slice * bytes, strides->row * bytes}};
    if (((intptr_t(view.data) | view.stride_bytes.slice | view.stride_bytes.row) % alignment) == 0)
      return view;
  }
  // Whole blocks make every row of the copy aligned.
  const int64_t row_bytes = tensor.columns() * tensor.element_bytes();
  return {contiguous_copy(tensor, call).data(), {rows.per_slice() * row_bytes, row_bytes}};
}

}  // namespace

Dtype element_type(ScalarType dtype) {
  switch (dtype) {
    case ScalarType::bfloat16:
      return Dtype::bfloat16;
    case ScalarType::float16:
      return Dtype::float16;
    case ScalarType::float32:
      return Dtype::float32;
    case ScalarType::float8_e4m3fn:
      return Dtype::e4m3;
    default:
      return Dtype::e2m1;
  }
}

Operand view_operand(const Tensor& tensor, Rows rows, Call& call, CodeLayout layout) {
  Operand operand;
  operand.dtype = element_type(tensor.dtype());
  operand.layout = layout;
  const bool must_copy = layout == CodeLayout::aiter && !tensor.is_contiguous();
  const DenseRows view = dense_rows(must_copy ? contiguous_copy(tensor, call) : tensor, rows,
                                    row_alignment(operand.dtype), call);
  operand.data = view.data;
  operand.slice_stride = view.stride_bytes.slice;
  operand.row_stride = view.stride_bytes.row;
  return operand;
}

ScaleView<const uint8_t> view_scales(const Scales& scales, int64_t blocks, Call& call) {
  if (!scales.tensor) return {};
  if (scales.layout != ScaleLayout::row)
    return contiguous_scales(scales.tensor.data(), scales.layout, scales.rows, blocks);
  const DenseRows view = dense_rows(scales.tensor, scales.rows, /*alignment=*/1, call);
  return {view.data, ScaleLayout::row, view.stride_bytes.slice, view.stride_bytes.row};
}

GlobalScale view_global_scale(const Tensor& tensor, Rows rows, Call& call) {
  const auto floats = [](const Tensor& of) { return reinterpret_cast<const float*>(of.data()); };
  if (!tensor) return {};
  if (tensor.numel() == 1) return {floats(tensor), 0, 0};
  if (const auto strides = row_strides(tensor, rows))
    return {floats(tensor), strides->slice, strides->row};
  const Tensor& copy = converted_copy(tensor, rows.sizes, ScalarType::float32, call);
  return {floats(copy), rows.per_slice(), 1};
}

FloatView<const void> view_bias(const Tensor& bias, Call& call) {
  if (!bias) return {};
  const Tensor& usable =
      is_float(bias.dtype()) ? bias : converted_copy(bias, bias.sizes(), ScalarType::float32, call);
  const int64_t slice_stride = usable.dim() == 2 ? usable.strides()[0] : 0;
  return {usable.data(), element_type(usable.dtype()), slice_stride, 0, column_stride(usable)};
}

Norm view_norm(Norm options, const Tensor& weight, Call& call) {
  if (!weight) return {};
  const Operand row = view_operand(weight, {}, call);
  return {row.data, row.dtype, options.eps, options.shift};
}

Residual view_residual(const Tensor& residual, Call& call) {
  if (!residual) return {};
  return {view_contiguous(residual, call), element_type(residual.dtype())};
}

const uint8_t* view_contiguous(const Tensor& tensor, Call& call) {
  return (tensor.is_contiguous() ? tensor : contiguous_copy(tensor, call)).data();
}

const int32_t* view_offsets(const Tensor& offsets, Call& call) {
  return reinterpret_cast<const int32_t*>(dense_rows(offsets, {}, sizeof(int32_t), call).data);
}

std::optional<FloatView<void>> view_output(const Tensor& out, Rows rows) {
  const auto strides = row_strides(out, rows);
  if (!strides) return std::nullopt;
  return FloatView<void>{out.mutable_data(), element_type(out.dtype()), strides->slice,
                         strides->row, column_stride(out)};
}

}  // namespace fp4::binding
