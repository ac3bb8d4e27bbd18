// The RMS norm of x, as a separate pass before a GEMM. Each wave takes one row, and reads it twice:
// first for the sum of squares, and then to write the normalised row to scratch memory.
#include "hip/kernels.h"

namespace fp4::hip {
namespace {

__global__ void __launch_bounds__(kBlockThreads) norm_kernel(Cells cells, Product p, void* out) {
  cells.with_mine([&](int64_t, int64_t token, int64_t) {
    const uint32_t pieces = ceil_div(p.k, kPieceK);
    float squares = 0;
    for (uint32_t piece = lane(); piece < pieces; piece += kWaveSize) {
      const FloatPiece x = load_floats(p.x.dtype, p.x.row(0, token), piece, p.k);
      float halves[2] = {};
#pragma unroll
      for (int i = 0; i < kPieceK; ++i) halves[2 * i / kPieceK] += x.values[i] * x.values[i];
      squares += halves[0] + (has_second_half(piece, p.k) ? halves[1] : 0);
    }
    const uint32_t totals = scan_lanes(bit_cast<uint32_t>(squares), [](uint32_t a, uint32_t b) {
      return bit_cast<uint32_t>(bit_cast<float>(a) + bit_cast<float>(b));
    });
    const float factor = p.norm.factor(bit_cast<float>(from_lane(totals, kWaveSize - 1)) / p.k);

    for (uint32_t piece = lane(); piece < pieces; piece += kWaveSize) {
      const FloatPiece x = load_floats(p.x.dtype, p.x.row(0, token), piece, p.k),
                       weight = load_floats(p.norm.dtype, p.norm.weight, piece, p.k);
      const auto at = [&](int i) { return p.norm(x.values[i], factor, weight.values[i]); };
#pragma unroll
      for (int i = 0; i < kPieceK; i += 4) {
        if (i < kPieceK / 2 || has_second_half(piece, p.k))
          store_floats<4>(out, p.x.dtype, token * p.k + int64_t(piece) * kPieceK + i,
                          Floats{at(i), at(i + 1), at(i + 2), at(i + 3)});
      }
    }
  });
}

}  // namespace

Product normalize_x(const Product& p, Scratch& scratch, hipStream_t stream) {
  void* rows = scratch.allocate(p.m * normed_row_bytes(p));
  launch_cells(norm_kernel, Cells{1, p.m, kWaveSize}, stream, p, rows);
  return after_norm(p, static_cast<const uint8_t*>(rows));
}

}  // namespace fp4::hip
