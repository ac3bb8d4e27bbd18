// Finishes a tile: global scales and bias in float32, then the only rounding.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/floats.h"

namespace fp4::cpu {

// Overwrites `sums`, which has a row for each row of the tile.
template <class Isa, int kColumns>
void write_tile(const Product& product, const Tile& tile, float (*sums)[kColumns]) {
  float w_scales[kColumns], bias[kColumns];
  for (int n = 0; n < tile.n_count; ++n) {
    w_scales[n] = product.w.global_scale.at(tile.slice, tile.n_begin + n);
    bias[n] = -0.0f;  // adding it changes nothing, not even the sign of a zero
  }
  if (const auto& view = product.bias; view.data) {
    const int64_t offset = view.index(tile.slice, 0, tile.n_begin) * bytes_per_element(view.dtype);
    widen(view.dtype, static_cast<const uint8_t*>(view.data) + offset, view.column_stride,
          tile.n_count, bias);
  }

  const FloatView<void> out = product.out;
  for (int m = 0; m < tile.m_count; ++m) {
    const float x_scale = product.x.global_scale.at(tile.slice, tile.m_begin + m);
    for (int n = 0; n < tile.n_count; ++n)
      sums[m][n] = sums[m][n] * w_scales[n] * x_scale + bias[n];
    uint8_t* const target =
        static_cast<uint8_t*>(out.data) +
        out.index(tile.slice, tile.m_begin + m, tile.n_begin) * bytes_per_element(out.dtype);
    if (out.column_stride == 1) {
      narrow(sums[m], tile.n_count, out.dtype, target, 1);  // a constant stride vectorises
    } else {
      narrow(sums[m], tile.n_count, out.dtype, target, out.column_stride);
    }
  }
}

}  // namespace fp4::cpu
