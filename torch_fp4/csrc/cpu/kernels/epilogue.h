// Finishes a tile: global scales, bias, gate and residual in float32, then the only rounding.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/floats.h"

namespace fp4::cpu {

FP4_INLINE void copy_element(Dtype dtype, const uint8_t* source, uint8_t* target) {
  dtype == Dtype::float32 ? memcpy(target, source, 4) : memcpy(target, source, 2);
  keep_scalar();
}

// `sums` has a row for each row of the tile, with every column initialised.
template <class Isa>
FP4_NO_INLINE void write_tile(const Product& product, const Tile& tile,
                              const float (*sums)[kTileColumns]) {
  using Floats = typename Isa::Floats;
  alignas(64) float w_scales[kTileColumns] = {}, bias[kTileColumns], results[kTileColumns];
  alignas(64) uint8_t dense[sizeof(results)];  // strided elements pass through here

  for (int n = 0; n < tile.n_count; ++n, keep_scalar())
    w_scales[n] = product.w.global_scale.at(tile.slice, product.stored_row(tile.n_begin + n));
  for (float& value : bias) value = -0.0f;  // adding it changes nothing, not even a zero's sign
  if (const auto& view = product.bias; view.data) {
    const int bytes = bytes_per_element(view.dtype);
    for (int n = 0; n < tile.n_count; ++n) {
      const int64_t index = view.index(tile.slice, 0, product.stored_row(tile.n_begin + n));
      copy_element(view.dtype, static_cast<const uint8_t*>(view.data) + index * bytes,
                   dense + n * bytes);
    }
    widen<Isa>(view.dtype, dense, tile.n_count, bias);
  }

  const int64_t first = product.gate ? tile.n_begin / 2 : tile.n_begin;
  const int count = product.gate ? tile.n_count / 2 : tile.n_count;
  const FloatView<void>& out = product.out;
  const int bytes = bytes_per_element(out.dtype);
  for (int m = 0; m < tile.m_count; ++m) {
    const float x_scale = product.x.global_scale.at(tile.slice, tile.m_begin + m);
    for (int n = 0; n < tile.n_count; n += Isa::kLanes)
      store(results + n, load<Floats>(sums[m] + n) * load<Floats>(w_scales + n) * x_scale +
                             load<Floats>(bias + n));
    if (product.gate) {
      for (int n = 0; n < count; ++n) results[n] = product.gate(results[2 * n], results[2 * n + 1]);
    }
    const int64_t index = out.index(tile.slice, tile.m_begin + m, first);
    if (const auto [data, dtype] = product.residual; data) {
      alignas(64) float residual[kTileColumns];
      widen<Isa>(dtype, static_cast<const uint8_t*>(data) + index * bytes_per_element(dtype), count,
                 residual);
      for (int n = 0; n < count; ++n) results[n] += residual[n];
    }
    uint8_t* const target = static_cast<uint8_t*>(out.data) + index * bytes;
    narrow<Isa>(results, count, out.dtype, out.column_stride == 1 ? target : dense);
    if (out.column_stride == 1) continue;
    for (int n = 0; n < count; ++n)
      copy_element(out.dtype, dense + n * bytes, target + n * out.column_stride * bytes);
  }
}

}  // namespace fp4::cpu
