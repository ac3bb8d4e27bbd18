// Kernels that turn one span of one row from floats to codes or back.
//
// A span passes through float32 on the stack in a few short loops, each of them simple to
// vectorise. Quantisation is limited by its arithmetic, and the rest by their stores.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/encode.h"
#include "cpu/kernels/floats.h"
#include "cpu/kernels/packed.h"

namespace fp4::cpu {

template <class Isa, Format kFormat>
class SpanKernels {
 public:
  static void quantize(const Quantization& problem, const Span& span) {
    alignas(64) float values[kSpanElements];
    uint8_t scales[kSpanBlocks];
    read_floats(problem.x, span, values);
    SpanEncoder<Isa, kFormat>::encode(
        values, span.k_count, problem.rule, problem.x.global_scale.at(span.slice, span.row),
        problem.codes + flat_index(problem.rows, problem.k, span) / 2, scales);
    const ScaleLayout layout = problem.scales.layout;
    uint8_t* const row = problem.scales.row(span.slice, span.row) +
                         scale_column_offset(layout, span.k_begin / kBlock);
    for (int block = 0; block < span.k_count / kBlock; ++block, keep_scalar())
      row[scale_column_offset(layout, block)] = scales[block];
  }

  static void dequantize(const Dequantization& problem, const Span& span) {
    alignas(64) float values[kSpanElements];
    read_codes(problem.codes, span, problem.codes.global_scale.at(span.slice, span.row), values);
    const int64_t offset =
        flat_index(problem.rows, problem.k, span) * bytes_per_element(problem.out_dtype);
    narrow<Isa>(values, span.k_count, problem.out_dtype,
                static_cast<uint8_t*>(problem.out) + offset);
  }

  // The global scale of x is left for the epilogue.
  FP4_NO_INLINE static void expand_x(const Product& product, const Span& span, float* values) {
    const Operand& x = product.x;
    if (x.dtype == Dtype::e2m1) {
      read_codes(x, span, 1.0f, values);
    } else {
      read_floats(x, span, values);
      if (product.quantize_x) {
        uint8_t codes[kSpanElements / 2], scales[kSpanBlocks];
        SpanEncoder<Isa, kFormat>::encode(values, span.k_count, default_rule(kFormat),
                                          x.global_scale.at(span.slice, span.row), codes, scales);
        decode(codes, scales, span.k_count, 1.0f, values);
      }
    }
    for (int i = span.k_count; i < kSpanElements; ++i) values[i] = 0.0f;
  }

 private:
  static constexpr int kBlock = block_size(kFormat);
  static constexpr int kSpanBlocks = kSpanElements / kBlock;

  static int64_t flat_index(int64_t rows, int64_t k, const Span& span) {
    return (span.slice * rows + span.row) * k + span.k_begin;
  }

  static void read_floats(const Operand& x, const Span& span, float* values) {
    const uint8_t* source = x.row(span.slice, span.row) + span.k_begin * bytes_per_element(x.dtype);
    widen<Isa>(x.dtype, source, span.k_count, values);
  }

  // Only the weight of a product may have shuffled codes, and that never comes here.
  static void read_codes(const Operand& x, const Span& span, float global_scale, float* values) {
    const ScaleLayout layout = x.scales.layout;
    const uint8_t* const row =
        x.scales.row(span.slice, span.row) + scale_column_offset(layout, span.k_begin / kBlock);
    uint8_t scales[kSpanBlocks];
    gather_scales(layout, row, span.k_count / kBlock, scales);
    decode(x.row(span.slice, span.row) + span.k_begin / 2, scales, span.k_count, global_scale,
           values);
  }

  FP4_NO_INLINE static void decode(const uint8_t* codes, const uint8_t* scales, int count,
                                   float global_scale, float* __restrict values) {
    for (int byte = 0; byte < count / 2; byte += 8, keep_scalar()) {
      FP4_UNROLL
      for (int i = byte; i < byte + 8; ++i) store(values + 2 * i, kTables.code_pairs[codes[i]]);
    }
    for (int block = 0; block < count / kBlock; ++block, values += kBlock) {
      const float factor = decode_scale(kFormat, scales[block]) * global_scale;
      FP4_UNROLL
      for (int i = 0; i < kBlock; i += Isa::kLanes)
        store(values + i, load<typename Isa::Floats>(values + i) * factor);
    }
  }
};

}  // namespace fp4::cpu
