// The staging pass, which converts any kind of x into MFMA fragments before the GEMM. So x is
// converted once, and not by every block. Each wave writes one fragment, of 16 tokens by 128 of k,
// in the layout that LDS will hold. Memory bandwidth is expected to be the limit.
#pragma once

#include "hip/common/launch.h"
#include "hip/gemm/units.h"

namespace fp4::hip {

template <class MatrixUnit>
FP4_DEVICE typename MatrixUnit::Piece load_any_x(const Product& p, int64_t slice, int64_t token,
                                                 uint32_t piece, int part) {
  constexpr Format kFormat = MatrixUnit::kFormat;
  if (p.x.dtype == Dtype::e2m1)
    return MatrixUnit::prepare(AnyPackedRow<kFormat>(p.x, slice, token)(piece, p.k));
  const uint8_t* row = p.x.row(slice, token);
  if constexpr (MatrixUnit::kUnit == Unit::bf16) {
    if (p.x.dtype == Dtype::e4m3)
      return bfloat16_part(load_floats<Dtype::e4m3>(row, piece, p.k), 0);
  }
  const FloatPiece x = load_floats(p.x.dtype, row, piece, p.k);
  if constexpr (MatrixUnit::kUnit == Unit::bf16) {
    if (!p.quantize_x) return bfloat16_part(x, part);
  }
  const float global_scale = p.x.global_scale.at(slice, token);
  return MatrixUnit::prepare(quantize_piece<kFormat>(x, default_rule(kFormat), global_scale));
}

// A row of `cells` is a tile of tokens, and holds its fragments as [step][group].
template <class MatrixUnit>
__global__ void __launch_bounds__(kBlockThreads)
    stage_kernel(Cells cells, Product p, uint32_t groups, uint32_t parts,
                 typename MatrixUnit::Fragment* out) {
  cells.with_mine([&](int64_t slice, int64_t tile, int64_t cell) {
    const uint32_t fragment = cell / kWaveSize, step = fragment / groups;
    const Tokens tokens = find_tokens<MatrixUnit::kUnit>(p, slice, tile, groups * kGroupRows);
    if (tokens.count == 0 || tokens.slice == p.slices) return;  // no block reads this tile
    const int64_t token = tokens.at(fragment % groups * kGroupRows + lane_row());
    const uint32_t piece = lane_piece(step / parts);
    const auto x = load_any_x<MatrixUnit>(p, slice, token, piece, step % parts);
    const int64_t first = (slice * cells.rows + tile) * (cells.per_row / kWaveSize);
    out[first + fragment].put(x, elements_from(piece, p.k));
  });
}

template <class MatrixUnit>
const void* stage_x(const Product& p, const Plan& plan, Scratch& scratch, hipStream_t stream) {
  using Fragment = typename MatrixUnit::Fragment;
  const Tile tile = plan.variant.tile;
  const int64_t per_tile = plan.stages * tile.steps * tile.token_groups();
  const Cells cells = {slices_of_x(p), plan.token_tiles, per_tile * kWaveSize};
  void* out = scratch.allocate(cells.slices * cells.rows * per_tile * sizeof(Fragment));
  launch_cells(stage_kernel<MatrixUnit>, cells, stream, p, tile.token_groups(), plan.parts,
               static_cast<Fragment*>(out));
  return out;
}

}  // namespace fp4::hip
