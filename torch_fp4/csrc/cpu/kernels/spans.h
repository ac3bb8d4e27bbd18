// Kernels that turn one span of one row from floats to codes or back.
//
// A span passes through float32 on the stack in a few short loops, each simple enough for the
// compiler to vectorise. Quantisation is bound by its arithmetic, the rest by memory.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/floats.h"

namespace fp4::cpu {

// The two values of every code byte.
struct CodePairs {
  float values[256][2] = {};

  constexpr CodePairs() {
    constexpr float kValues[16] = {0.0f,  0.5f,  1.0f,  1.5f,  2.0f,  3.0f,  4.0f,  6.0f,
                                   -0.0f, -0.5f, -1.0f, -1.5f, -2.0f, -3.0f, -4.0f, -6.0f};
    for (int byte = 0; byte < 256; ++byte) {
      values[byte][0] = kValues[byte & 15];
      values[byte][1] = kValues[byte >> 4];
    }
  }
};
constexpr CodePairs kCodePairs;

template <class Isa, Format kFormat>
class SpanKernels {
 public:
  static void quantize(const Quantization& problem, const Span& span) {
    alignas(64) float values[kSpanElements];
    uint8_t scales[kSpanBlocks];
    read_floats(problem.x, span, values);
    encode(values, span.k_count, problem.rule, problem.x.global_scale.at(span.slice, span.row),
           problem.codes + flat_index(problem.rows, problem.k, span) / 2, scales);
    const ScaleLayout layout = problem.scales.layout;
    uint8_t* const row = problem.scales.row(span.slice, span.row) +
                         scale_column_offset(layout, span.k_begin / kBlock);
    for (int block = 0; block < span.k_count / kBlock; ++block)
      row[scale_column_offset(layout, block)] = scales[block];
  }

  static void dequantize(const Dequantization& problem, const Span& span) {
    alignas(64) float values[kSpanElements];
    read_codes(problem.codes, span, problem.codes.global_scale.at(span.slice, span.row), values);
    const int64_t offset =
        flat_index(problem.rows, problem.k, span) * bytes_per_element(problem.out_dtype);
    narrow(values, span.k_count, problem.out_dtype, static_cast<uint8_t*>(problem.out) + offset, 1);
  }

  // The global scale of x is left for the epilogue.
  static void expand_x(const Product& product, const Span& span, float* values) {
    const Operand& x = product.x;
    if (x.dtype == Dtype::e2m1) {
      read_codes(x, span, 1.0f, values);
    } else {
      read_floats(x, span, values);
      if (product.quantize_x) {
        uint8_t codes[kSpanElements / 2], scales[kSpanBlocks];
        encode(values, span.k_count, default_rule(kFormat), x.global_scale.at(span.slice, span.row),
               codes, scales);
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
    widen(x.dtype, source, 1, span.k_count, values);
  }

  // Only the weight of a product may have shuffled codes, and that never comes here.
  static void read_codes(const Operand& x, const Span& span, float global_scale, float* values) {
    const ScaleLayout layout = x.scales.layout;
    const uint8_t* const row =
        x.scales.row(span.slice, span.row) + scale_column_offset(layout, span.k_begin / kBlock);
    uint8_t scales[kSpanBlocks];
    for (int block = 0; block < span.k_count / kBlock; ++block)
      scales[block] = row[scale_column_offset(layout, block)];
    decode(x.row(span.slice, span.row) + span.k_begin / 2, scales, span.k_count, global_scale,
           values);
  }

  static void encode(const float* values, int count, Rule rule, float global_scale,
                     uint8_t* __restrict codes, uint8_t* __restrict scales) {
    for (int block = 0; block < count / kBlock; ++block, values += kBlock, codes += kBlock / 2) {
      uint32_t largest = 0;
      for (int i = 0; i < kBlock; ++i) {
        const uint32_t magnitude = magnitude_bits(values[i]);
        largest = magnitude > largest ? magnitude : largest;
      }
      scales[block] = choose_scale<kFormat>(rule, largest, global_scale);
      const BlockEncoder<kFormat> encoder(scales[block], global_scale);
      for (int i = 0; i < kBlock / 2; ++i)
        codes[i] = uint8_t(encoder(values[2 * i]) | encoder(values[2 * i + 1]) << 4);
    }
  }

  static void decode(const uint8_t* codes, const uint8_t* scales, int count, float global_scale,
                     float* __restrict values) {
    for (int block = 0; block < count / kBlock; ++block, values += kBlock, codes += kBlock / 2) {
      const float factor = decode_scale(kFormat, scales[block]) * global_scale;
      for (int i = 0; i < kBlock / 2; ++i) {
        values[2 * i] = kCodePairs.values[codes[i]][0] * factor;
        values[2 * i + 1] = kCodePairs.values[codes[i]][1] * factor;
      }
    }
  }
};

}  // namespace fp4::cpu
