// A question to a GPU back end's planner, as _native/planner.py lays it out.
#pragma once

#include "core/problem.h"

namespace fp4 {

// A card, and a product of contiguous operands. Enumerations come as their numbers.
struct PlanQuery {
  int64_t capability, sm_count, hardware, memory_gb_per_s;
  int64_t format, m, n, k, slices;
  int64_t x_dtype, quantize_x, shuffled_w, scale_layout;
  int64_t grouped, batch_invariant, allows_fp8, fp8_weights;

  bool is_amd() const { return capability >= 900; }  // it is then the number after "gfx"

  Product product() const {
    Product p;
    p.format = Format(format);
    p.slices = slices, p.m = m, p.n = n, p.k = k;
    p.quantize_x = quantize_x, p.grouped = grouped, p.batch_invariant = batch_invariant;
    p.allows_fp8 = allows_fp8;
    p.x = contiguous(Dtype(x_dtype), m, ScaleLayout::row);
    p.w = contiguous(fp8_weights ? Dtype::e4m3 : Dtype::e2m1, n, ScaleLayout(scale_layout));
    p.w.layout = shuffled_w ? CodeLayout::aiter : CodeLayout::row;
    return p;
  }

  Operand contiguous(Dtype dtype, int64_t rows, ScaleLayout layout) const {
    Operand operand;
    operand.dtype = dtype;
    operand.row_stride = k * bits_per_element(dtype) / 8;
    operand.slice_stride = rows * operand.row_stride;
    const int64_t columns = padded_scale_columns(layout, k / block_size(Format(format)));
    operand.scales = {nullptr, layout, padded_scale_rows(layout, rows) * columns, columns};
    return operand;
  }
};

}  // namespace fp4
