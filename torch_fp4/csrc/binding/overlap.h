// Whether writing to a tensor could change an input, or another of its own elements. Deciding that
// exactly is NP-hard, so both tests answer "may": they pass every view that slicing and permuting
// commonly give, and never one that does overlap. torch_fp4/_checks/overlap.py is their twin.
#pragma once

#include "binding/tensor.h"

namespace fp4::binding {

// False if each dimension steps over all that the dimensions with smaller strides span.
inline bool may_overlap_itself(const Tensor& tensor) {
  const Dims sizes = tensor.sizes(), strides = tensor.strides();
  if (tensor.numel() == 0) return false;
  for (size_t outer = 0; outer < sizes.size(); ++outer) {
    int64_t span = 0;
    for (size_t inner = 0; inner < sizes.size(); ++inner) {
      if (inner != outer && strides[inner] <= strides[outer])
        span += (sizes[inner] - 1) * strides[inner];
    }
    if (sizes[outer] > 1 && strides[outer] <= span) return true;
  }
  return false;
}

// The bytes from a tensor's first to its last, leaving out steps that are multiples of `period`.
inline int64_t span_bytes(const Tensor& tensor, int64_t period = 0) {
  int64_t span = tensor.element_bytes();
  for (size_t d = 0; d < tensor.dim(); ++d) {
    const int64_t step = tensor.strides()[d] * tensor.element_bytes();
    if (period == 0 || step % period != 0) span += (tensor.sizes()[d] - 1) * step;
  }
  return span;
}

// False if the two lie apart, or interleave with one of out's strides as the period, as two ranges
// of columns of one matrix do.
inline bool may_overlap(const Tensor& out, const Tensor& input) {
  if (out.numel() == 0 || input.numel() == 0) return false;
  const int64_t distance = intptr_t(input.data()) - intptr_t(out.data());
  if (distance >= span_bytes(out) || -distance >= span_bytes(input)) return false;
  for (const int64_t stride : out.strides()) {
    const int64_t period = stride * out.element_bytes();
    if (period == 0) continue;
    const int64_t phase = (distance % period + period) % period;
    if (phase >= span_bytes(out, period) && phase + span_bytes(input, period) <= period)
      return false;
  }
  return true;
}

}  // namespace fp4::binding
