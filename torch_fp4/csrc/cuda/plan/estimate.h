// What the kernels' estimates share. A kernel has fixed costs, and limits that overlap. Times are
// in microseconds.
#pragma once

#include <cmath>

#include "cuda/plan/descriptor.h"

namespace fp4::cuda {

// A maximum with a rounded corner: limits that are close do not overlap perfectly.
inline double slowest(double a, double b, double c = 0) {
  return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b + c * c * c * c));
}

// The host never sees the offsets, so it expects tokens to choose their groups at random. A few
// rows are more likely one token's, whose experts all differ.
inline double active_slices(const Product& p) {
  if (!p.grouped) return p.slices;
  return p.m <= std::clamp<int64_t>(p.slices / 4, 4, 8)
             ? std::min(p.m, p.slices)
             : p.slices * -std::expm1(-double(p.m) / p.slices);
}

// In all slices together.
inline double expected_token_tiles(const Product& p, int64_t tokens, Tile tile, const Costs& c) {
  if (!p.grouped) return double(p.slices) * ceil_div(tokens, tile.tokens);
  const double groups = active_slices(p);
  return std::max(groups, double(tokens) / tile.tokens + c.unfilled_tiles_per_group * groups);
}

// At the published bandwidth.
inline double memory_us(double bytes, const Card& card) {
  return bytes / (card.architecture.bytes_per_sm_us() * card.sm_count);
}

inline double weight_bytes(const Product& p) {
  return active_slices(p) * p.n * p.k * (has_fp8_weights(p) ? 1 : 0.5 + 1.0 / block_size(p.format));
}

inline double weight_read_us(const Product& p, const Card& card, const Costs& c) {
  return c.read_factor * memory_us(weight_bytes(p), card);
}

// For a kernel that reads whole rows in order, `reads` times in all slices together.
inline double row_read_us(const Product& p, double reads, const Card& card, const Costs& c) {
  return c.whole_rows_factor * weight_read_us(p, card, c) * reads / active_slices(p);
}

// On one multiprocessor, at the published rate.
inline double tensor_us(double rows, double tokens, double k, const Card& card) {
  return 2 * rows * tokens * k / card.architecture.flops_per_sm_us();
}

// The same for mma.sync.
inline double mma_us(double rows, double tokens, double k, const Card& card) {
  return 2 * rows * tokens * k / card.architecture.mma_flops_per_sm_us();
}

// NVFP4 has to divide.
inline bool quantizes_slowly(const Product& p) { return p.quantize_x && p.format == Format::nvfp4; }

inline double x_millions(const Product& p) {
  return 1e-6 * slices_of_x(p) * p.m * x_parts(p) * p.k;
}

// A first pass that writes x as bfloat16.
inline double x_pass_us(const Product& p, double at_least_us, const Costs& c) {
  return c.x_pass_start_us + (quantizes_slowly(p) ? c.x_pass_nvfp4_us : 0) +
         std::max(at_least_us, c.x_pass_rate_us * x_millions(p));
}

}  // namespace fp4::cuda
