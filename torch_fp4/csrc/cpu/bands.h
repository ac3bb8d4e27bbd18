// Cuts the rows of a product into bands, each of which meets one slice of w.
#pragma once

#include <algorithm>

#include "cpu/kernels.h"

namespace fp4::cpu {

struct Band {
  int64_t slice, m_begin;
  int m_count;
};

// Calls `body(band)` for the bands in order, and so never for an empty group. Returns the row at
// which the last slice ends.
template <class Body>
int64_t for_each_band(const Product& product, Body body) {
  int64_t end = 0;
  for (int64_t slice = 0; slice < product.slices; ++slice) {
    int64_t row = product.grouped ? end : 0;
    end = product.grouped ? std::clamp<int64_t>(product.offsets[slice], row, product.m) : product.m;
    while (row < end) {
      // Equal heights: a last band of few rows would decode the whole weight for little use.
      const int rows = int(ceil_div(end - row, ceil_div(end - row, kBlockedTileRows)));
      body(Band{slice, row, rows});
      row += rows;
    }
  }
  return end;
}

}  // namespace fp4::cpu
