// Turns checked tensors into the views of core/problem.h: in place where their strides allow it,
// and otherwise through a copy that lives as long as the call.
#pragma once

#include <optional>

#include "binding/call.h"
#include "binding/checks.h"

namespace fp4::binding {

Dtype element_type(ScalarType dtype);

// A tensor that was left out gives an empty view.
Operand view_operand(const Tensor& tensor, Rows rows, Call& call,
                     CodeLayout layout = CodeLayout::row);
ScaleView<const uint8_t> view_scales(const Scales& scales, int64_t blocks, Call& call);
GlobalScale view_global_scale(const Tensor& tensor, Rows rows, Call& call);
FloatView<const void> view_bias(const Tensor& bias, Call& call);
Norm view_norm(Norm options, const Tensor& weight, Call& call);
Residual view_residual(const Tensor& residual, Call& call);  // for a contiguous result
const int32_t* view_offsets(const Tensor& offsets, Call& call);
const uint8_t* view_contiguous(const Tensor& tensor, Call& call);

// Nothing, if the rows of `out` are not evenly spaced.
std::optional<FloatView<void>> view_output(const Tensor& out, Rows rows);

template <class Byte>
ScaleView<Byte> contiguous_scales(Byte* data, ScaleLayout layout, Rows rows, int64_t blocks) {
  const int64_t columns = padded_scale_columns(layout, blocks);
  return {data, layout, padded_scale_rows(layout, rows.per_slice()) * columns, columns};
}

}  // namespace fp4::binding
