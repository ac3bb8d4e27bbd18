// Addresses of a warp's weight rows in the mma.sync kernels, for any layout and any gate.
#pragma once

#include "core/problem.h"
#include "cuda/common/ptx.cuh"

namespace fp4::cuda {

// Within an aligned tile of 64 rows, each bit of a row's index adds a fixed byte offset.
struct RowSteps {
  int64_t one, sixteen, thirty_two;

  template <class Offset>
  explicit RowSteps(Offset offset) : one(offset(1)), sixteen(offset(16)), thirty_two(offset(32)) {}

  static RowSteps of_codes(const Product& p) {
    return RowSteps(
        [&](int row) { return code_row_offset(p.w.layout, p.stored_row(row), p.w.row_stride); });
  }
  static RowSteps of_scales(const Product& p) {
    return RowSteps([&](int row) {
      return scale_row_offset(p.w.scales.layout, p.stored_row(row), p.w.scales.row_stride);
    });
  }

  // From a lane's first row to the row `16 * tile + row` after it.
  FP4_DEVICE int64_t to(int tile, int row) const {
    return row * one + tile % 2 * sixteen + tile / 2 * thirty_two;
  }
};

}  // namespace fp4::cuda
