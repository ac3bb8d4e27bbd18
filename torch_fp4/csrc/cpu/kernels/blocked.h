// The product for many rows of x: an SGEMM whose packing step is the weight's decoder.
//
// Vectors run along n, and x is broadcast. For each span of k, two vectors' worth of weight rows
// are decoded and scaled into a panel in L1; a code times its scale is exact in float32. All rows
// of the tile then pass over the panel, six at a time, from L2.
// The limit is the multiply-add units: decoding a panel costs as much as a few rows of x.
#pragma once

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/packed.h"

namespace fp4::cpu {

template <class Isa, Format kFormat>
class BlockedProduct {
 public:
  static void multiply(const Product& product, const Tile& tile) {
    PackedPanel packed;
    alignas(64) Panel panel;
    alignas(64) float sums[kBlockedTileRows][kTileColumns];
    memset(sums, 0, tile.m_count * sizeof(sums[0]));

    for (int64_t k = 0; k < product.k; k += kSpanElements) {
      const float* const x = tile.x + k * tile.m_count;
      const int k_count = at_most(kSpanElements, product.k - k);
      for (int n = 0; n < tile.n_count; n += kPanelColumns) {
        gather_panel(product, {tile.slice, tile.n_begin + n, k, k_count},
                     at_most(kPanelColumns, tile.n_count - n), packed);
        decode_panel(packed, k_count, panel);
        for (int m = 0, rows; m < tile.m_count; m += rows) {
          rows = next_share(kRegisterRows, tile.m_count - m);
          with_constant<kRegisterRows>(rows, [&](auto count) {
            multiply_panel<decltype(count)::value>(x + m * kSpanElements, panel, k_count,
                                                   &sums[m][n]);
          });
        }
      }
    }
    write_tile<Isa>(product, tile, sums);
  }

 private:
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kBlock = block_size(kFormat);
  // Twelve sums, two vectors of weights and a broadcast of x fit sixteen registers.
  static constexpr int kRegisterRows = 6;
  static constexpr int kPanelVectors = 2;
  static constexpr int kPanelColumns = kPanelVectors * kLanes;
  static_assert(kTileColumnMultiple % kPanelColumns == 0);
  using Panel = Floats[kSpanElements][kPanelVectors];
  using CodeRow = uint8_t[kSpanElements / 2];

  // A panel's operands in one layout and with no ragged edge, which keeps the decoder simple.
  struct alignas(64) PackedPanel {
    CodeRow codes[kPanelColumns];
    float scales[kSpanElements / kBlock][kPanelColumns];
  };

  // Gathers the span in each of `rows` rows, of which `first` names the first.
  FP4_NO_INLINE static void gather_panel(const Product& product, const Span first, int rows,
                                         PackedPanel& packed) {
    const Operand w = product.w;
    if (rows < kPanelColumns || first.k_count % kChunkElements != 0)
      memset(&packed, 0, sizeof(packed));
    const int64_t top = product.stored_row(first.row);
    const uint8_t* codes =
        w.row(first.slice, top) + code_column_offset(w.layout, first.k_begin / 2);
    const uint8_t* scales = w.scales.row(first.slice, top) +
                            scale_column_offset(w.scales.layout, first.k_begin / kBlock);
    // In every layout the rows of an aligned group of 16 are evenly spaced.
    const int64_t code_stride = code_row_offset(w.layout, 1, w.row_stride);
    const int64_t scale_stride = scale_row_offset(w.scales.layout, 1, w.scales.row_stride);
    int64_t scale_offsets[kPanelColumns];

    for (int row = 0; row < rows; ++row) {
      const int64_t distance = product.stored_row(first.row + row) - top;
      const uint8_t* const row_codes = codes + distance * code_stride;
      scale_offsets[row] = distance * scale_stride;
      // The row's next span is due once the tile's other panels have had their turn.
      prefetch(uintptr_t(row_codes) + sizeof(CodeRow), sizeof(CodeRow));
      prefetch(uintptr_t(scales + scale_offsets[row]) + kSpanElements / kBlock,
               kSpanElements / kBlock);
      if (w.layout == CodeLayout::row && first.k_count == kSpanElements) {
        memcpy(packed.codes[row], row_codes, sizeof(CodeRow));
      } else {
        gather_codes(w.layout, row_codes, first.k_count / 2, packed.codes[row]);
      }
    }
    for (int block = 0; block < first.k_count / kBlock; ++block) {
      const uint8_t* const column = scales + scale_column_offset(w.scales.layout, block);
      for (int row = 0; row < rows; ++row, keep_scalar())
        packed.scales[block][row] = kTables.weight_scales[int(kFormat)][column[scale_offsets[row]]];
    }
  }

  FP4_NO_INLINE static void decode_panel(const PackedPanel& packed, int k_count, Panel& panel) {
    for (int k = 0; k < k_count; k += kChunkElements) {
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        Words octets[4];
        transpose_chunks(&packed.codes[vector * kLanes][k / 2], octets);
        FP4_UNROLL
        for (int octet = 0; octet < 4; ++octet) {
          const CodeVector<Isa> weights(octets[octet]);
          const Floats factors =
              load<Floats>(&packed.scales[k / kBlock + 8 * octet / kBlock][vector * kLanes]);
          FP4_UNROLL
          for (int i = 0; i < 8; ++i)
            panel[k + 8 * octet + i][vector] = weights.values(i / 4, i % 4) * factors;
        }
      }
    }
  }

  // Transposes one chunk of kLanes rows while it is packed, when a shuffle moves eight times as
  // many weights as it would later. Each result holds eight k of every row, four rows to a segment,
  // in pieces of two bytes: just what `CodeVector` spreads to one row per lane.
  static FP4_INLINE void transpose_chunks(const uint8_t* codes, Words (&octets)[4]) {
    const auto rows = [&](int row) {
      return Isa::load_segments(codes + row * sizeof(CodeRow), 4 * sizeof(CodeRow));
    };
    const auto rows01 = Isa::template interleave<16>(rows(0), rows(1));
    const auto rows23 = Isa::template interleave<16>(rows(2), rows(3));
    const auto front = Isa::template interleave<32>(rows01.low, rows23.low);
    const auto back = Isa::template interleave<32>(rows01.high, rows23.high);
    octets[0] = front.low, octets[1] = front.high, octets[2] = back.low, octets[3] = back.high;
  }

  // Adds kRows rows of x times the panel to `sums`.
  template <int kRows>
  FP4_NO_INLINE static void multiply_panel(const float* x, const Panel& panel, int k_count,
                                           float* sums) {
    Floats span_sums[kRows][kPanelVectors] = {};
    for (const auto* weights = panel; weights < panel + k_count; weights += 4, x += 4) {
      FP4_UNROLL
      for (int k = 0; k < 4; ++k) {
        FP4_UNROLL
        for (int m = 0; m < kRows; ++m) {
          const Floats value = Isa::broadcast(x[m * kSpanElements + k]);
          FP4_UNROLL
          for (int vector = 0; vector < kPanelVectors; ++vector)
            span_sums[m][vector] = Isa::fma(weights[k][vector], value, span_sums[m][vector]);
        }
      }
    }
    FP4_UNROLL
    for (int m = 0; m < kRows; ++m) {
      FP4_UNROLL
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        float* const sum = sums + m * kTileColumns + vector * kLanes;
        store(sum, load<Floats>(sum) + span_sums[m][vector]);
      }
    }
  }
};

}  // namespace fp4::cpu
