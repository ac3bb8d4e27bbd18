// The second half of split-K. A thread adds up four results in a fixed order, so no bit depends on
// which block finished first, and no counter has to outlive the call.
#include "hip/kernels.h"

namespace fp4::hip {
namespace {

__global__ void __launch_bounds__(kBlockThreads)
    reduce_kernel(Cells cells, const float* partials, int k_split, Epilogue epilogue) {
  const int64_t n = 4 * cells.per_row;
  cells.with_mine([&](int64_t slice, int64_t token, int64_t cell) {
    const int64_t first = 4 * cell;
    const float* row = partials + (slice * k_split * cells.rows + token) * n;
    Floats sums = {};
#pragma unroll 4
    for (int split = 0; split < k_split; ++split, row += cells.rows * n)
      sums += load<Floats>(row + first);
    epilogue(epilogue.columns(slice, first), token, sums);
  });
}

}  // namespace

void launch_reduce(const Product& p, const float* partials, int k_split, hipStream_t stream) {
  const Cells cells = {p.slices, p.m, partial_columns(p) / 4};
  launch_cells(reduce_kernel, cells, stream, partials, k_split, Epilogue(p));
}

}  // namespace fp4::hip
