// The boundary between the code that splits work over threads and the kernels that do it.
// Every instruction set fills one `Kernels` table from the same templates in kernels/.
#pragma once

#include "core/problem.h"

namespace fp4::cpu {

// All work along k goes span by span. The size keeps a span of up to 32 decoded weight rows in L1.
constexpr int kSpanElements = 256;

// Up to `kSpanElements` elements of one row: a whole number of blocks.
struct Span {
  int64_t slice, row, k_begin;
  int k_count;
};

// A rectangle of sums, which one thread computes over all of k. Its columns count rows of w as
// `Product::stored_row` takes them, so a gate and its up are in one tile.
struct Tile {
  int64_t slice, m_begin, n_begin;
  int m_count, n_count;
  const float* x;  // the tile's rows as [span][m_count][kSpanElements]
};

// The largest tiles. A span of x and the sums of a blocked one take 240 KiB, to stay in L2.
constexpr int kDirectTileRows = 10;
constexpr int kBlockedTileRows = 192;
constexpr int kTileColumns = 64;

// One way to compute a product.
struct Method {
  // Writes `kSpanElements` floats, in the method's own order: a span of x with its block scales
  // applied, padded with zeros.
  void (*expand_x)(const Product&, const Span&, float* values);
  void (*multiply)(const Product&, const Tile&);
  int column_multiple;  // other widths of a tile would waste part of a vector or a panel
};

struct Kernels {
  void (*quantize)(const Quantization&, const Span&);
  void (*dequantize)(const Dequantization&, const Span&);
  Method direct, blocked;
};

struct InstructionSet {
  const char* name;
  Kernels nvfp4, mxfp4;
};

extern const InstructionSet kPortable;
extern const InstructionSet kAvx2, kAvx512;  // on x86-64 only

// The kernels of the forced instruction set, or else of the best one that this CPU has.
const Kernels& select_kernels(Format format);

}  // namespace fp4::cpu
