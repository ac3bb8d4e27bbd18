// The reduction and epilogue of split-K. Each thread adds up the partial sums of four results in a
// fixed order. So the result does not depend on which block finished first, and no counter has to
// outlive the call. The sums of torch's matmul take the same epilogue, as a single split.
#include "hip/kernels.h"

namespace fp4::hip {
namespace {

// The first offset above a token is the same one with or without clamping.
FP4_DEVICE int64_t group_of(const Product& p, int64_t token) {
  int64_t group = 0;
  while (group < p.slices && p.offsets[group] <= token) ++group;
  return group;
}

__global__ void __launch_bounds__(kBlockThreads)
    reduce_kernel(Cells cells, const float* partials, int k_split, Corner corner, Product p) {
  const Epilogue epilogue(p);
  const int64_t n = 4 * cells.per_row;
  cells.with_mine([&](int64_t slice, int64_t token, int64_t cell) {
    const float* row = partials + (slice * k_split * cells.rows + token) * n;
    Floats sums = {};
#pragma unroll 4
    for (int split = 0; split < k_split; ++split, row += cells.rows * n)
      sums += load<Floats>(row + 4 * cell);
    slice += corner.slice, token += corner.token;
    const int64_t first = corner.row + 4 * cell;
    if (p.grouped) slice = group_of(p, token);
    if (slice == p.slices) return epilogue.clear(token, first);
    epilogue(epilogue.columns(slice, first), token, sums);
  });
}

}  // namespace

void launch_reduce(const Product& p, const float* partials, int k_split, hipStream_t stream) {
  const Cells cells = {slices_of_x(p), p.m, partial_columns(p) / 4};
  launch_cells(reduce_kernel, cells, stream, partials, k_split, Corner(), p);
}

void launch_finish(const Product& p, const float* sums, const Corner& corner, int64_t tokens,
                   int64_t rows, hipStream_t stream) {
  launch_cells(reduce_kernel, Cells{1, tokens, rows / 4}, stream, sums, 1, corner, p);
}

}  // namespace fp4::hip
