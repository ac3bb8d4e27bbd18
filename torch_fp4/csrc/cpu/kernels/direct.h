// The product for a few rows of x: weights go from their codes to the multiply in registers.
//
// Vectors run along k. x is shuffled once into the order in which codes decode most cheaply. Every
// 16 products are summed unscaled and then scaled, so a scale costs one multiply-add per row of x.
// A tile takes k in sweeps whose part of x stays in L1 while the tile's weight rows pass by.
// The limit is the vector ports: decoding takes about twice as many operations as a row of x.
#pragma once

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/packed.h"
#include "cpu/kernels/spans.h"

namespace fp4::cpu {

template <class Isa, Format kFormat>
class DirectProduct {
 public:
  // Puts each element where `CodeVector::values` puts the weight that it meets.
  static void expand_x(const Product& product, const Span& span, float* __restrict shuffled) {
    alignas(64) float values[kSpanElements];
    SpanKernels<Isa, kFormat>::expand_x(product, span, values);
    for (int k = 0; k < kSpanElements; k += kStepElements) {
      for (int half = 0; half < 2; ++half, shuffled += 4 * kLanes) {
        // Transposes four by four within each segment.
        const auto quad = [&](int j) {
          return Isa::load_segments(values + k + 16 * half + 4 * j, kChunkElements);
        };
        const auto even = Isa::template interleave<32>(quad(0), quad(2));
        const auto odd = Isa::template interleave<32>(quad(1), quad(3));
        store(shuffled, Isa::template interleave<32>(even.low, odd.low));
        store(shuffled + 2 * kLanes, Isa::template interleave<32>(even.high, odd.high));
      }
    }
  }

  static void multiply(const Product& product, const Tile& tile) {
    alignas(64) Sums sums;
    memset(sums, 0, tile.m_count * sizeof(sums[0]));
    for (int m = 0, rows; m < tile.m_count; m += rows) {
      rows = next_share(kRegisterRows, tile.m_count - m);
      with_constant<kRegisterRows>(rows, [&](auto count) {
        constexpr int kRows = decltype(count)::value;
        constexpr int kSweepElements = kSweepSpans / kRows * kSpanElements;
        for (int64_t k = 0; k < product.k; k += kSweepElements)
          sweep<kRows>(product, tile, m, k, at_most(kSweepElements, product.k - k), sums);
      });
    }
    write_tile<Isa>(product, tile, sums);
  }

 private:
  using Floats = typename Isa::Floats;
  using Sums = float[kDirectTileRows][kTileColumns];
  static constexpr int kLanes = Isa::kLanes;
  static constexpr int kBlock = block_size(kFormat);
  static constexpr int kStepElements = 8 * kLanes;  // one vector of codes
  static constexpr int kSweepSpans = 16;            // 16 KiB of x, half of the smallest L1
  static constexpr int kPrefetchRows = 2;
  // More rows would spill. For a few more, decoding twice is still cheaper than filling panels.
  static constexpr int kRegisterRows = 6;

  template <int kRows>
  FP4_NO_INLINE static void sweep(const Product& product, const Tile& tile, int m_begin,
                                  int64_t k_begin, int k_count, Sums& sums) {
    const Operand& w = product.w;
    const int64_t code_offset = code_column_offset(w.layout, k_begin / 2);
    const int64_t scale_offset = scale_column_offset(w.scales.layout, k_begin / kBlock);

    // Rows are read in place unless they are shuffled. What follows a row may be unmapped or a NaN
    // scale, so a last partial step reads a padded copy.
    const int tail = k_count % kStepElements, whole = k_count - tail;
    uint8_t gathered_codes[kSweepSpans * kSpanElements / 2];
    uint8_t gathered_scales[kSweepSpans * kSpanElements / kBlock];
    uint8_t tail_codes[kStepElements / 2] = {}, tail_scales[kStepElements / kBlock] = {};
    const auto x_at = [&](int k) {
      const int64_t span_begin = k_begin + k / kSpanElements * kSpanElements;
      return tile.x + span_begin * tile.m_count + m_begin * kSpanElements + k % kSpanElements;
    };

    for (int n = 0; n < tile.n_count; ++n) {
      const int64_t row = product.stored_row(tile.n_begin + n);
      const uint8_t* codes = w.row(tile.slice, row) + code_offset;
      const uint8_t* scales = w.scales.row(tile.slice, row) + scale_offset;
      // A sweep is too short a run of addresses for the hardware's prefetcher.
      const uintptr_t later_codes = uintptr_t(codes) + kPrefetchRows * w.row_stride;
      const uintptr_t later_scales = uintptr_t(scales) + kPrefetchRows * w.scales.row_stride;
      if (w.layout != CodeLayout::row) {
        gather_codes(w.layout, codes, k_count / 2, gathered_codes);
        codes = gathered_codes;
      }
      if (w.scales.layout != ScaleLayout::row) {
        gather_scales(w.scales.layout, scales, k_count / kBlock, gathered_scales);
        scales = gathered_scales;
      }
      if (tail) {
        gather_codes(CodeLayout::row, codes + whole / 2, tail / 2, tail_codes);
        gather_scales(ScaleLayout::row, scales + whole / kBlock, tail / kBlock, tail_scales);
      }

      Floats totals[kRows] = {};
      for (int k = 0; k < k_count; k += kSpanElements) {
        prefetch(later_codes + k / 2, kSpanElements / 2);
        prefetch(later_scales + k / kBlock, kSpanElements / kBlock);
        const float* x = x_at(k);
        const float* const x_end = x + at_most(kSpanElements, whole - k);
        FP4_NO_UNROLL
        for (; x < x_end; x += kStepElements) {
          // Or GCC would save one row's x on the stack, to reuse as another row's in a later step.
          step(codes, scales, opaque(x), totals);
          codes += kStepElements / 2;
          scales += kStepElements / kBlock;
        }
      }
      if (tail) step(tail_codes, tail_scales, x_at(whole), totals);
      FP4_UNROLL
      for (int m = 0; m < kRows; ++m) sums[m_begin + m][n] += Isa::sum_lanes(totals[m]);
    }
  }

  template <int kRows>
  static FP4_INLINE void step(const uint8_t* codes, const uint8_t* scales, const float* x,
                              Floats (&totals)[kRows]) {
    const CodeVector<Isa> weights(load<typename Isa::Words>(codes));
    FP4_UNROLL
    for (int half = 0; half < 2; ++half, x += 4 * kLanes) {
      const Floats factors = Isa::fill_segments([&](int segment) {
        const int block = (segment * kChunkElements + 16 * half) / kBlock;
        return kTables.weight_scales[int(kFormat)][scales[block]];
      });
      FP4_UNROLL
      for (int m = 0; m < kRows; ++m) {
        const float* const row = x + m * kSpanElements;
        Floats sum = weights.values(half, 0) * load<Floats>(row);
        FP4_UNROLL
        for (int i = 1; i < 4; ++i)
          sum = Isa::fma(weights.values(half, i), load<Floats>(row + i * kLanes), sum);
        totals[m] = Isa::fma(sum, factors, totals[m]);
      }
    }
  }
};

}  // namespace fp4::cpu
