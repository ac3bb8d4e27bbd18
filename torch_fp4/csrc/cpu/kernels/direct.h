// The product for a few rows of x: weights go from their codes to the multiply in registers.
//
// A tile is walked one strip at a time, each over all of k, so the weight is read once and in
// order. Each block is summed unscaled and then scaled, which costs one multiply per block and not
// one per weight. The limit is the vector ports: decoding takes more of them than a row of x does.
#pragma once

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/strip.h"

namespace fp4::cpu {

template <class Isa, int kRows>
struct DirectSums {
  using Floats = typename Isa::Floats;
  // Independent sums per row, to hide the latency of the multiply-add.
  static constexpr int kChains = kRows <= 2 ? 2 : 1;

  const float* x;  // the current span
  Floats totals[kRows];
  Floats block[kRows][kChains];

  FP4_INLINE void begin_block(Floats) {
    FP4_UNROLL
    for (int m = 0; m < kRows; ++m) {
      FP4_UNROLL
      for (int chain = 0; chain < kChains; ++chain) block[m][chain] = Floats{};
    }
  }

  FP4_INLINE void visit(int k, int offset, Floats weights) {
    FP4_UNROLL
    for (int m = 0; m < kRows; ++m) {
      Floats& sum = block[m][offset / 2 % kChains];
      sum = Isa::fma(weights, Isa::broadcast(x + k + m * kSpanElements + offset), sum);
    }
  }

  FP4_INLINE void end_block(Floats scales) {
    FP4_UNROLL
    for (int m = 0; m < kRows; ++m) {
      FP4_UNROLL
      for (int chain = 1; chain < kChains; ++chain) block[m][0] += block[m][chain];
      totals[m] = Isa::fma(block[m][0], scales, totals[m]);
    }
  }
};

template <class Isa, Format kFormat, int kRows>
void multiply_rows(const Product& product, const Tile& tile, float (*sums)[kDirectTileColumns]) {
  for (int n = 0; n < tile.n_count; n += Isa::kLanes) {
    Strip<Isa, kFormat> strip(product, tile.slice, tile.n_begin + n);
    DirectSums<Isa, kRows> strip_sums{};
    for (int64_t k = 0; k < product.k; k += kSpanElements) {
      strip_sums.x = tile.x + k * kRows;
      strip.decode_span(k, strip_sums);
    }
    FP4_UNROLL
    for (int m = 0; m < kRows; ++m) store(&sums[m][n], strip_sums.totals[m]);
  }
}

template <class Isa, Format kFormat>
void multiply_direct(const Product& product, const Tile& tile) {
  alignas(64) float sums[kDirectTileRows][kDirectTileColumns];
  with_constant<kDirectTileRows>(tile.m_count, [&](auto rows) {
    multiply_rows<Isa, kFormat, decltype(rows)::value>(product, tile, sums);
  });
  write_tile<Isa>(product, tile, sums);
}

}  // namespace fp4::cpu
