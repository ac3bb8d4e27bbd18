// The product for many rows of x: an SGEMM whose packing step is the weight's decoder.
//
// For each span of k, two strips at a time are decoded and scaled into a panel in L1, and all rows
// of the tile pass over it, six at a time, from L2. A code times its scale is exact in float32.
// The limit is the multiply-add units; decoding a panel costs about as much as three rows of x.
#pragma once

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/strip.h"

namespace fp4::cpu {

// Twelve sums, two vectors of weights and a broadcast of x fit sixteen registers.
constexpr int kPanelStrips = 2;
constexpr int kRegisterRows = 6;

template <class Isa>
struct PanelWriter {
  using Floats = typename Isa::Floats;

  Floats* column;  // of a panel laid out as [k][kPanelStrips]
  Floats scales;

  FP4_INLINE void begin_block(Floats block_scales) { scales = block_scales; }
  FP4_INLINE void visit(int k, int offset, Floats weights) {
    (column + k * kPanelStrips)[offset * kPanelStrips] = weights * scales;
  }
  FP4_INLINE void end_block(Floats) {}
};

// Adds kRows rows of x times the panel to `sums`.
template <class Isa, int kRows>
void multiply_panel(const float* x, const typename Isa::Floats* panel, int k_count, float* sums) {
  using Floats = typename Isa::Floats;
  Floats span_sums[kRows][kPanelStrips] = {};
#pragma GCC unroll 4
  for (int k = 0; k < k_count; ++k, ++x, panel += kPanelStrips) {
    FP4_UNROLL
    for (int m = 0; m < kRows; ++m) {
      const Floats value = Isa::broadcast(x + m * kSpanElements);
      FP4_UNROLL
      for (int strip = 0; strip < kPanelStrips; ++strip)
        span_sums[m][strip] = Isa::fma(panel[strip], value, span_sums[m][strip]);
    }
  }
  FP4_UNROLL
  for (int m = 0; m < kRows; ++m) {
    FP4_UNROLL
    for (int strip = 0; strip < kPanelStrips; ++strip) {
      float* const sum = sums + m * kBlockedTileColumns + strip * Isa::kLanes;
      store(sum, load<Floats>(sum) + span_sums[m][strip]);
    }
  }
}

template <class Isa, Format kFormat>
void decode_panel(const Product& product, int64_t slice, int64_t first_row, int64_t k_begin,
                  typename Isa::Floats* panel) {
  for (int strip = 0; strip < kPanelStrips; ++strip) {
    // A strip past the last row repeats the first strip, and its sums are dropped.
    const int64_t row = first_row + strip * Isa::kLanes;
    PanelWriter<Isa> writer{panel + strip, {}};
    Strip<Isa, kFormat>(product, slice, row < product.n ? row : first_row)
        .decode_span(k_begin, writer);
  }
}

template <class Isa, Format kFormat>
void multiply_blocked(const Product& product, const Tile& tile) {
  constexpr int kPanelColumns = kPanelStrips * Isa::kLanes;
  static_assert(kBlockedTileColumns % kPanelColumns == 0);
  alignas(64) typename Isa::Floats panel[kSpanElements * kPanelStrips];
  alignas(64) float sums[kBlockedTileRows][kBlockedTileColumns];
  memset(sums, 0, tile.m_count * sizeof(sums[0]));

  for (int64_t k = 0; k < product.k; k += kSpanElements) {
    const float* const x = tile.x + k * tile.m_count;
    const int k_count = at_most(kSpanElements, product.k - k);
    for (int n = 0; n < tile.n_count; n += kPanelColumns) {
      decode_panel<Isa, kFormat>(product, tile.slice, tile.n_begin + n, k, panel);
      for (int m = 0, rows; m < tile.m_count; m += rows) {
        // The last two steps share their rows: one or two alone would wait on latency.
        const int left = tile.m_count - m;
        rows = left <= kRegisterRows ? left : at_most(kRegisterRows, ceil_div(left, 2));
        with_constant<kRegisterRows>(rows, [&](auto count) {
          multiply_panel<Isa, decltype(count)::value>(x + m * kSpanElements, panel, k_count,
                                                      &sums[m][n]);
        });
      }
    }
  }
  write_tile<Isa>(product, tile, sums);
}

}  // namespace fp4::cpu
