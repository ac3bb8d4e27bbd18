// Quantisation and dequantisation: every span of every row is independent.
#include <cstring>

#include "cpu/backend.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace fp4::cpu {
namespace {

// Padding is scattered through the tiles, and scales are few, so whole slices are cleared.
void clear_scale_padding(const Quantization& problem) {
  const ScaleView<uint8_t>& scales = problem.scales;
  const int64_t columns = problem.k / block_size(problem.format);
  const int64_t slice_bytes =
      padded_scale_rows(scales.layout, problem.rows) * padded_scale_columns(scales.layout, columns);
  if (slice_bytes == problem.rows * columns) return;
  for (int64_t slice = 0; slice < problem.slices; ++slice)
    std::memset(scales.row(slice, 0), 0, slice_bytes);
}

}  // namespace

void quantize(const Quantization& problem, const Context& context) {
  const Kernels& kernels = select_kernels(problem.format);
  clear_scale_padding(problem);
  for_each_span(context, problem.slices, problem.rows, problem.k,
                [&](const Span& span) { kernels.quantize(problem, span); });
}

void dequantize(const Dequantization& problem, const Context& context) {
  const Kernels& kernels = select_kernels(problem.format);
  for_each_span(context, problem.slices, problem.rows, problem.k,
                [&](const Span& span) { kernels.dequantize(problem, span); });
}

}  // namespace fp4::cpu
