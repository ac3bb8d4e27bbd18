// What the binding hands to a back end: pointers, sizes and strides, and no torch type.
// A back end may assume that a problem is valid and that its result has at least one element.
#pragma once

#include <cstddef>

#include "core/gate.h"
#include "core/layouts.h"
#include "core/norm.h"
#include "core/quantize.h"

namespace fp4 {

// One scale byte per block, at any alignment. Padding of the tiled layouts may hold anything.
template <class Byte>
struct ScaleView {
  Byte* data = nullptr;
  ScaleLayout layout = ScaleLayout::row;
  int64_t slice_stride = 0;
  int64_t row_stride = 0;  // the padded column count in the tiled layouts

  FP4_INLINE Byte* row(int64_t slice, int64_t index) const {
    return data + slice * slice_stride + scale_row_offset(layout, index, row_stride);
  }
  FP4_INLINE Byte& at(int64_t slice, int64_t index, int64_t block) const {
    return row(slice, index)[scale_column_offset(layout, block)];
  }
};

// One float32 factor per row. Strides count elements and are zero where it is broadcast.
struct GlobalScale {
  const float* data = nullptr;  // null means 1
  int64_t slice_stride = 0;
  int64_t row_stride = 0;

  FP4_INLINE float at(int64_t slice, int64_t row) const {
    return data ? data[slice * slice_stride + row * row_stride] : 1.0f;
  }
};

// Every row of an operand starts at a multiple of this many bytes; the binding copies the others.
FP4_INLINE constexpr int row_alignment(Dtype dtype) { return dtype == Dtype::e2m1 ? 8 : 16; }

// Slices of rows of k dense elements. Strides count bytes and may be zero.
struct Operand {
  const uint8_t* data = nullptr;
  Dtype dtype = Dtype::e2m1;
  CodeLayout layout = CodeLayout::row;  // only a weight may be shuffled, and is then contiguous
  int64_t slice_stride = 0;
  int64_t row_stride = 0;
  ScaleView<const uint8_t> scales;
  GlobalScale global_scale;

  FP4_INLINE const uint8_t* row(int64_t slice, int64_t index) const {
    return data + slice * slice_stride + code_row_offset(layout, index, row_stride);
  }
};

// A [slices, rows, columns] array of bfloat16, float16 or float32. Strides count elements.
template <class Void>
struct FloatView {
  Void* data = nullptr;
  Dtype dtype = Dtype::float32;
  int64_t slice_stride = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  FP4_INLINE int64_t index(int64_t slice, int64_t row, int64_t column) const {
    return slice * slice_stride + row * row_stride + column * column_stride;
  }
};

// One float32 factor for each 128 rows by 128 of k of an FP8 weight.
struct TileScales {
  static constexpr int kSide = 128;

  const float* data = nullptr;  // null if absent
  int64_t row_stride = 0;
};

// Floats with the shape and strides of a product's `out`.
struct Residual {
  const void* data = nullptr;  // null if absent
  Dtype dtype = Dtype::float32;
};

// out[l, m, n] = sum * w.global_scale * x.global_scale + bias + residual, in that order and in
// float32, where sum runs over k of x[l, m, k] * w[l, n, k] with block scales applied. k may be 0.
struct Product {
  Format format = Format::nvfp4;
  int64_t slices = 0, m = 0, n = 0, k = 0;
  bool quantize_x = false;  // float x is first quantised by the format's default rule
  Operand x, w;
  FloatView<const void> bias;  // null data if absent; its row stride is zero
  FloatView<void> out;

  // A grouped product has one x and one `out` of m rows, both with a slice stride of zero, and each
  // slice of w, if there is any, serves a run of those rows. `offsets` has the runs' ends, which
  // are still to be clamped between the one before and m. Rows past the last become zero.
  bool grouped = false;
  const int32_t* offsets = nullptr;  // contiguous

  // With a gate, n is even and `out` has n / 2 columns. Grouped and gated products have float x
  // that is not quantised, row-major codes and scales, and a contiguous `out`.
  Gate gate;

  // Either comes with the same operands as a gate, and with one slice that is not grouped. A
  // residual has no gate.
  Norm norm;
  Residual residual;

  // A row's result must not depend on m, on the slices, or on the other rows.
  bool batch_invariant = false;

  // precision="fp8": a back end may round x and the weights to E4M3, each row under its own scale.
  bool allows_fp8 = false;

  // The NVIDIA back end also takes an E4M3 weight, in one slice and with float x. The format is
  // then MXFP4, whose block scales the weight may have or lack.
  TileScales w_tile_scales;

  // Kernels take a gate and its up as the neighbours 2j and 2j + 1. This is where codes, scales,
  // global scales and bias keep them.
  FP4_INLINE int64_t stored_row(int64_t row) const {
    return gate.rows == GateRows::halves ? (row >> 1) + (row & 1) * (n >> 1) : row;
  }
};

// All groups share one x.
constexpr int64_t slices_of_x(const Product& p) { return p.grouped ? 1 : p.slices; }

constexpr int64_t result_columns(const Product& p) {
  return p.gate.rows == GateRows::none ? p.n : p.n / 2;
}

// For a back end that applies the norm in a pass of its own, which writes x to `rows`.
constexpr int64_t normed_row_bytes(const Product& p) {
  return p.k * bits_per_element(p.x.dtype) / 8;
}

constexpr Product after_norm(Product p, const uint8_t* rows) {
  p.x.data = rows, p.x.row_stride = normed_row_bytes(p), p.x.slice_stride = 0;
  p.norm = {};
  return p;
}

// Float rows to contiguous codes and scales. The back end zeroes the scales' padding.
struct Quantization {
  Format format = Format::nvfp4;
  Rule rule = Rule::max;
  int64_t slices = 0, rows = 0, k = 0;
  Operand x;
  uint8_t* codes = nullptr;
  ScaleView<uint8_t> scales;
};

// Codes to contiguous floats: code * (block scale * global scale) in float32, then rounded.
struct Dequantization {
  Format format = Format::nvfp4;
  int64_t slices = 0, rows = 0, k = 0;
  Operand codes;
  void* out = nullptr;
  Dtype out_dtype = Dtype::float32;
};

// Uninitialised memory on the problem's device, from torch's allocator, freed when the call
// returns. It is 64-byte aligned on the CPU and 512-byte aligned on a GPU.
class Scratch {
 public:
  virtual void* allocate(size_t bytes) = 0;

 protected:
  ~Scratch() = default;
};

// torch's matmul, on the problem's device and stream.
class Matmul {
 public:
  // sums[m, n] = x[m, k] * w[n, k], summed in float32. x and w are bfloat16. Only x's rows may be
  // apart.
  virtual void multiply(const Operand& x, const void* w, float* sums, int64_t m, int64_t n,
                        int64_t k) = 0;

 protected:
  ~Matmul() = default;
};

}  // namespace fp4
