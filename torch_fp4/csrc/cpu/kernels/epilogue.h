// Finishes a tile: global scales and bias in float32, then the only rounding.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/floats.h"

namespace fp4::cpu {

// Copies `count` elements of `dtype`, with strides in elements.
FP4_INLINE void copy_strided(Dtype dtype, int count, const uint8_t* source, int64_t source_stride,
                             uint8_t* target, int64_t target_stride) {
  for (int i = 0; i < count; ++i, keep_scalar()) {
    if (dtype == Dtype::float32) {
      memcpy(target + 4 * i * target_stride, source + 4 * i * source_stride, 4);
    } else {
      memcpy(target + 2 * i * target_stride, source + 2 * i * source_stride, 2);
    }
  }
}

// `sums` has a row for each row of the tile, with every column initialised.
template <class Isa>
FP4_NO_INLINE void write_tile(const Product& product, const Tile& tile,
                              const float (*sums)[kTileColumns]) {
  using Floats = typename Isa::Floats;
  alignas(64) float w_scales[kTileColumns] = {}, bias[kTileColumns], results[kTileColumns];
  alignas(64) uint8_t dense[sizeof(results)];  // strided elements pass through here

  for (int n = 0; n < tile.n_count; ++n, keep_scalar())
    w_scales[n] = product.w.global_scale.at(tile.slice, tile.n_begin + n);
  for (float& value : bias) value = -0.0f;  // adding it changes nothing, not even a zero's sign
  if (const auto& view = product.bias; view.data) {
    const int64_t offset = view.index(tile.slice, 0, tile.n_begin) * bytes_per_element(view.dtype);
    copy_strided(view.dtype, tile.n_count, static_cast<const uint8_t*>(view.data) + offset,
                 view.column_stride, dense, 1);
    widen<Isa>(view.dtype, dense, tile.n_count, bias);
  }

  const FloatView<void>& out = product.out;
  for (int m = 0; m < tile.m_count; ++m) {
    const float x_scale = product.x.global_scale.at(tile.slice, tile.m_begin + m);
    for (int n = 0; n < tile.n_count; n += Isa::kLanes)
      store(results + n, load<Floats>(sums[m] + n) * load<Floats>(w_scales + n) * x_scale +
                             load<Floats>(bias + n));
    uint8_t* const target =
        static_cast<uint8_t*>(out.data) +
        out.index(tile.slice, tile.m_begin + m, tile.n_begin) * bytes_per_element(out.dtype);
    narrow<Isa>(results, tile.n_count, out.dtype, out.column_stride == 1 ? target : dense);
    if (out.column_stride != 1)
      copy_strided(out.dtype, tile.n_count, dense, 1, target, out.column_stride);
  }
}

}  // namespace fp4::cpu
