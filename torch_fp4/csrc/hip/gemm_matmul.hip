// The route through torch's matmul, for large dense products with bfloat16 x.
//
// Layout: a slab of weight rows is expanded to bfloat16 in scratch memory, exactly and without its
//   global scales. torch writes float32 sums, and reduce.hip runs the epilogue on them.
// Work split: slabs of rows, and within each, chunks of tokens. A thread expands one piece.
// Limit: the matrix cores are expected to be. The two passes add the time to move 2.5 bytes for
//   each weight and 6 for each result.
#include "hip/common/decode.h"
#include "hip/kernels.h"

namespace fp4::hip {
namespace {

// The rows are in the kernels' order, with a gate next to its up. Past n they repeat the last.
template <Format kFormat>
__global__ void __launch_bounds__(kBlockThreads)
    expand_kernel(Cells cells, Product p, Corner corner, Words* slab) {
  cells.with_mine([&](int64_t, int64_t row, int64_t piece) {
    const int64_t stored_row = p.stored_row(std::min(corner.row + row, p.n - 1));
    const AnyPackedRow<kFormat> packed(p.w, corner.slice, stored_row);
    const Bfloat16Piece values = decode_piece<kFormat>(packed(piece, p.k));
    Words* words = slab + (row * p.k + piece * kPieceK) / kWordK;
#pragma unroll
    for (int i = 0; i < kPieceWords; ++i)
      if (i < kPieceWords / 2 || has_second_half(piece, p.k)) words[i] = values.words[i];
  });
}

}  // namespace

void launch_matmul(const Product& p, const Slabs& slabs, Scratch& scratch, Matmul& matmul,
                   hipStream_t stream) {
  const auto expand =
      p.format == Format::nvfp4 ? expand_kernel<Format::nvfp4> : expand_kernel<Format::mxfp4>;
  auto* slab = static_cast<Words*>(scratch.allocate(2 * p.k * slabs.rows));
  auto* sums = static_cast<float*>(scratch.allocate(sizeof(float) * slabs.tokens * slabs.rows));
  for (Corner at; at.slice < p.slices; ++at.slice) {
    for (at.row = 0; at.row < p.n; at.row += slabs.rows) {
      const int64_t rows = std::min<int64_t>(round_up(p.n - at.row, kSlabRowStep), slabs.rows);
      launch_cells(expand, Cells{1, rows, ceil_div(p.k, kPieceK)}, stream, p, at, slab);
      for (at.token = 0; at.token < p.m; at.token += slabs.tokens) {
        const int64_t tokens = std::min<int64_t>(p.m - at.token, slabs.tokens);
        Operand x = p.x;
        x.data = p.x.row(at.slice, at.token);
        matmul.multiply(x, slab, sums, tokens, rows, p.k);
        launch_finish(p, sums, at, tokens, rows, stream);
      }
    }
  }
}

}  // namespace fp4::hip
