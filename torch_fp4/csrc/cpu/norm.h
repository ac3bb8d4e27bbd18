// The RMS norm before a product. It is little work beside the product, so it has one version.
#pragma once

#include <algorithm>

#include "cpu/kernels/floats.h"
#include "cpu/parallel.h"

namespace fp4::cpu {

inline void normalize_row(const Product& p, const uint8_t* x, uint8_t* out) {
  struct AnyCpu;
  const int bytes = bytes_per_element(p.x.dtype);
  float values[kSpanElements], weights[kSpanElements];
  const auto for_each_span_of_x = [&](auto body) {
    for (int64_t first = 0; first < p.k; first += kSpanElements) {
      const int count = int(std::min<int64_t>(kSpanElements, p.k - first));
      widen<AnyCpu>(p.x.dtype, x + first * bytes, count, values);
      body(first, count);
    }
  };

  double squares = 0;
  for_each_span_of_x([&](int64_t, int count) {
    for (int i = 0; i < count; ++i) squares += values[i] * values[i];
  });
  const float factor = p.norm.factor(float(squares) / float(p.k));
  for_each_span_of_x([&](int64_t first, int count) {
    widen<AnyCpu>(p.norm.dtype, p.norm.weight + first * bytes_per_element(p.norm.dtype), count,
                  weights);
    for (int i = 0; i < count; ++i) values[i] = p.norm(values[i], factor, weights[i]);
    narrow<AnyCpu>(values, count, p.x.dtype, out + first * bytes);
  });
}

// The same product with x normalised, in scratch memory.
inline Product normalize_x(const Product& p, const Context& context) {
  constexpr int64_t kGrainElements = 1 << 15;
  const int64_t row_bytes = normed_row_bytes(p);
  auto* rows = static_cast<uint8_t*>(context.scratch.allocate(p.m * row_bytes));
  for_each_share(context, p.m, ceil_div(kGrainElements, p.k), [&](int64_t begin, int64_t end) {
    for (int64_t m = begin; m < end; ++m) normalize_row(p, p.x.row(0, m), rows + m * row_bytes);
  });
  return after_norm(p, rows);
}

}  // namespace fp4::cpu
