// The product for many rows of x: an SGEMM whose packing step is the weight's decoder.
//
// Vectors run along n, and x is broadcast. For each span of k, two vectors' worth of weight rows
// are decoded and scaled into a panel in L1; a code times its scale is exact in float32. All rows
// of the tile then pass over the panel, a few at a time, from L2.
// The limit is the multiply-add units: decoding a panel costs as much as a few rows of x.
#pragma once

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/packed.h"

namespace fp4::cpu {

template <class Isa, Format kFormat>
class BlockedProduct {
 public:
  static constexpr int kPanelVectors = 2;
  static constexpr int kPanelColumns = kPanelVectors * Isa::kLanes;

  static void multiply(const Product& product, const Tile& tile) {
    PackedPanel packed;
    alignas(64) Panel panel;
    alignas(64) float sums[kBlockedTileRows][kTileColumns];
    memset(sums, 0, tile.m_count * sizeof(sums[0]));
    PackedRow w_rows[kTileColumns];
    for (int n = 0; n < tile.n_count; ++n, keep_scalar()) {
      const int64_t row = product.stored_row(tile.n_begin + n);
      w_rows[n] = {product.w.row(tile.slice, row), product.w.scales.row(tile.slice, row)};
    }

    for (int64_t k = 0; k < product.k; k += kSpanElements) {
      const float* const x = tile.x + k * tile.m_count;
      const int k_count = at_most(kSpanElements, product.k - k);
      for (int n = 0; n < tile.n_count; n += kPanelColumns) {
        gather_panel(product.w, w_rows + n, at_most(kPanelColumns, tile.n_count - n), k, k_count,
                     packed);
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
  // The sums take three quarters of the registers. The rest hold the weights and a broadcast of x.
  static constexpr int kRegisterRows = Isa::kRegisters * 3 / 4 / kPanelVectors;
  static_assert(kTileColumns % kPanelColumns == 0);
  using Panel = Floats[kSpanElements][kPanelVectors];
  using CodeRow = uint8_t[kSpanElements / 2];

  struct PackedRow {
    const uint8_t *codes, *scales;
  };

  // A panel's operands in one layout and with no ragged edge, which keeps the decoder simple.
  struct alignas(64) PackedPanel {
    CodeRow codes[kPanelColumns];
    float scales[kSpanElements / kBlock][kPanelColumns];
  };

  // Gathers one span of each of `count` rows.
  FP4_NO_INLINE static void gather_panel(const Operand w, const PackedRow* rows, int count,
                                         int64_t k_begin, int k_count, PackedPanel& packed) {
    if (count < kPanelColumns || k_count % kChunkElements != 0) memset(&packed, 0, sizeof(packed));
    const int64_t code_offset = code_column_offset(w.layout, k_begin / 2);
    const int64_t scale_offset = scale_column_offset(w.scales.layout, k_begin / kBlock);

    for (int row = 0; row < count; ++row) {
      const uint8_t* const codes = rows[row].codes + code_offset;
      // The row's next span is due once the tile's other panels have had their turn.
      prefetch(uintptr_t(codes) + sizeof(CodeRow), sizeof(CodeRow));
      prefetch(uintptr_t(rows[row].scales + scale_offset) + kSpanElements / kBlock,
               kSpanElements / kBlock);
      if (w.layout == CodeLayout::row && k_count == kSpanElements) {
        memcpy(packed.codes[row], codes, sizeof(CodeRow));
      } else {
        gather_codes(w.layout, codes, k_count / 2, packed.codes[row]);
      }
    }
    for (int block = 0; block < k_count / kBlock; ++block) {
      const int64_t column = scale_offset + scale_column_offset(w.scales.layout, block);
      for (int row = 0; row < count; ++row, keep_scalar())
        packed.scales[block][row] = kTables.weight_scales[int(kFormat)][rows[row].scales[column]];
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
