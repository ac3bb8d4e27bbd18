// The planner as C functions, for _native/planner.py. They work in a build without CUDA too.
#include "cuda/plan/plan.h"

namespace fp4::cuda {
namespace {

// Valid until this thread's next call.
const char* keep(std::string text) {
  thread_local std::string kept;
  return (kept = std::move(text)).c_str();
}

Operand contiguous(Dtype dtype, Format format, int64_t rows, int64_t k, ScaleLayout layout) {
  Operand operand;
  operand.dtype = dtype;
  operand.row_stride = k * bits_per_element(dtype) / 8;
  operand.slice_stride = rows * operand.row_stride;
  const int64_t columns = padded_scale_columns(layout, k / block_size(format));
  operand.scales = {nullptr, layout, padded_scale_rows(layout, rows) * columns, columns};
  return operand;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// The plan for contiguous operands. The enumerations come as their numbers.
const char* torch_fp4_describe_plan(int64_t capability, int64_t sm_count, int64_t format,
                                    int64_t slices, int64_t m, int64_t n, int64_t k,
                                    int64_t x_dtype, int64_t quantize_x, int64_t scale_layout,
                                    int64_t grouped, int64_t batch_invariant) {
  Product p;
  p.format = Format(format);
  p.slices = slices, p.m = m, p.n = n, p.k = k;
  p.quantize_x = quantize_x, p.grouped = grouped, p.batch_invariant = batch_invariant;
  p.x = contiguous(Dtype(x_dtype), p.format, m, k, ScaleLayout::row);
  p.w = contiguous(Dtype::e2m1, p.format, n, k, ScaleLayout(scale_layout));
  return keep(describe(choose_plan(p, {int(capability), int(sm_count)})));
}

// One on each line.
const char* torch_fp4_list_kernels(int64_t capability) {
  std::string lines;
  for (const std::string& kernel : list_kernels(int(capability))) lines += kernel + "\n";
  return keep(lines);
}

bool torch_fp4_force_plan(const char* words) { return force_plan(words); }

}  // extern "C"
#pragma GCC visibility pop

}  // namespace fp4::cuda
