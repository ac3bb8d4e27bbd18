// How long a plan takes, in microseconds. A kernel has fixed costs, and limits that overlap.
//
// The constants are fitted to the times of competing plans for some 700 products on an H100.
// Other cards borrow them; only the order of the estimates matters.
#include <cmath>

#include "cuda/plan/plan.h"

namespace fp4::cuda {
namespace {

// A maximum with a rounded corner: limits that are close do not overlap perfectly.
double slowest(double a, double b, double c = 0) {
  return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b + c * c * c * c));
}

// The host never sees the offsets, so it expects tokens to choose their groups at random. A few
// rows are more likely one token's, whose experts all differ.
double active_slices(const Product& p) {
  if (!p.grouped) return p.slices;
  return p.m <= std::clamp<int64_t>(p.slices / 4, 4, 8)
             ? std::min(p.m, p.slices)
             : p.slices * -std::expm1(-double(p.m) / p.slices);
}

// In all slices together.
double expected_token_tiles(const Product& p, int64_t tokens, int tile_tokens) {
  if (!p.grouped) return double(p.slices) * ceil_div(tokens, tile_tokens);
  return std::max(active_slices(p), double(tokens) / tile_tokens + 0.45 * active_slices(p));
}

double weight_read_us(const Product& p, const Card& card) {
  constexpr double kBytesPerMultiprocessorUs = 20500;
  const double bytes = active_slices(p) * p.n * p.k * (0.5 + 1.0 / block_size(p.format));
  return bytes / (kBytesPerMultiprocessorUs * card.sm_count);
}

// Memory is faster when whole rows are read in order.
double row_read_us(const Product& p, const Card& card) { return 0.92 * weight_read_us(p, card); }

// NVFP4 has to divide.
bool quantizes_slowly(const Product& p) { return p.quantize_x && p.format == Format::nvfp4; }

double x_pass_us(const Product& p, const Plan& plan, const Card& card) {
  if (!plan.x_pass) return 0;
  const double millions = 1e-6 * slices_of_x(p) * wgmma_token_rows(p) * p.k;
  if (plan.kernel == Kernel::wgmma_fp8)
    return 3.5 + 1.7 * millions + 0.36 * weight_read_us(p, card);
  // Launched early, a short pass crowds onto the multiprocessors that a like product left idle.
  const int64_t idle = std::max<int64_t>(card.sm_count - plan.blocks, 0);
  const double crowded = plan.kernel == Kernel::mma ? 0 : std::min(90 * millions / (idle + 8), 5.5);
  return 1.2 + (quantizes_slowly(p) ? 0.67 : 0) + std::max(crowded, 1.3 * millions);
}

double norm_pass_us(const Product& p, const Plan& plan) {
  return p.norm && !applies_norm(p, plan) ? 1.5 + 1.3e-6 * p.m * p.k : 0;
}

double gemv_us(const Product& p, const Plan& plan, const Card& card) {
  const double steps =
      double(slices_of_x(p)) * p.m * gemv_row_pairs(p) * plan.k_split / (4 * card.sm_count);
  return 1.9 + (quantizes_slowly(p) ? 2.2 : 0) +
         slowest(row_read_us(p, card) * slices_of_x(p) * p.m / active_slices(p),
                 0.11 * steps * bfloat16_parts(p));
}

double skinny_us(const Product& p, const Plan& plan, const Card& card) {
  const double columns = expected_token_tiles(p, p.m, plan.tile.tokens);
  const bool is_wide = slices_of_x(p) * p.m > 8.5 * columns;  // takes two mmas
  const double tiles = std::ceil(columns * ceil_div(p.n, plan.tile.rows) / card.sm_count);
  const int64_t spans = ceil_div(p.k, plan.k_split * kSkinnyWarpK);
  const double carried = spans > 1 ? std::ceil(tiles / kSkinnyCarriedTiles) : 1;
  const double runs = spans * (carried + (columns - 1) / card.sm_count);
  const double load_tokens = 1.2 + (is_wide ? 0.11 : 0.012) * plan.k_split;
  const int teams = skinny_teams(plan.k_split);
  const double tile =
      std::max((is_wide ? 0.28 : 0.24) * ceil_div(teams * plan.k_split, 4) / teams, 0.4);
  const double read = row_read_us(p, card) * columns / active_slices(p);
  return (p.grouped ? 2.6 : 1.4) + load_tokens +
         slowest(read, spans * tiles * tile + (runs - 1) * load_tokens);
}

double tiny_us(const Product& p, const Plan& plan, const Card& card) {
  const int row_warps = plan.tile.rows / 16;
  const double warps = ceil_div(plan.blocks, card.sm_count) * plan.k_split * row_warps;
  const double x_loads = plan.tile.tokens / 2 / row_warps;
  return 1.0 + warps * (0.044 + (p.quantize_x ? 0.01 : 0.007) * x_loads) +
         0.39 * weight_read_us(p, card);
}

double mma_us(const Product& p, const Plan& plan, const Card& card) {
  const int row_tiles = plan.tile.rows / 16, token_tiles = plan.tile.tokens / 8;
  const double convert = !p.quantize_x || plan.x_pass ? 0.081 : quantizes_slowly(p) ? 0.57 : 0.17;
  const double step =
      bfloat16_parts(p) * (0.13 * row_tiles + (convert + 0.027 * row_tiles) * token_tiles);
  const int64_t steps = ceil_div(p.k, kMmaWarpK * plan.k_split);
  const double blocks =
      expected_token_tiles(p, p.m, plan.tile.tokens) * ceil_div(p.n, plan.tile.rows);
  const int64_t warps = std::ceil(blocks / card.sm_count) * plan.k_split;
  const int resident = row_tiles * token_tiles == 1 ? 32 : row_tiles < 4 ? 16 : 8;
  // Four schedulers share the warps, and cannot hide the stalls of the last one.
  const double issue =
      ceil_div(warps, 4) * (steps * step + 0.2) + steps * step * (warps <= 4 ? 0.98 : 0.75);
  const double latency = 1.0 * steps * ceil_div(warps, resident);
  const double read = weight_read_us(p, card);
  return (p.grouped ? 2.4 : 0.95) + slowest(issue, latency, read) + std::min(0.5 * read, 1.5);
}

double wgmma_us(const Product& p, const Plan& plan, const Card& card) {
  const double columns = expected_token_tiles(p, wgmma_token_rows(p), plan.tile.tokens);
  const int rows = plan.tile.rows;
  double tokens = plan.tile.tokens;
  if (p.grouped)  // its last tiles shrink
    tokens = std::clamp((wgmma_token_rows(p) + active_slices(p) * tokens / 8) / columns, tokens / 4,
                        tokens);
  const int teams = wgmma_teams(plan.tile), sharers = plan.share_x ? 2 : 1;
  const double tiles = columns * ceil_div(p.n, sharers * rows) * sharers;
  const double exact_waves = tiles * plan.k_split / card.sm_count;
  // Long products are limited by power, and what idle multiprocessors save speeds up the others.
  const bool is_long = 2.0 * slices_of_x(p) * p.m * p.n * p.k > 7e8 * card.sm_count;
  const double waves =
      is_long ? (std::ceil(exact_waves) + exact_waves) / 2 : std::ceil(exact_waves);
  const double stages = waves * round_up(ceil_div(p.k, kWgmmaStageK * plan.k_split), teams);

  // For one stage of 64 rows. The tensor cores' traffic in the register file slows the decoder.
  // Two warpgroups cannot hide the direct one's loads.
  const int token_bytes = plan.kernel == Kernel::wgmma_fp8 ? 1 : 2;
  const double tensor = 0.00105 * tokens * token_bytes;
  const double decode = plan.kernel == Kernel::wgmma_direct ? (teams * rows > 128 ? 0.18 : 0.195)
                        : plan.kernel == Kernel::wgmma      ? 0.14
                                                            : 0.13;
  const double multiply = stages * rows / 64 * slowest(decode + 0.46 * tensor, tensor);
  const double copy = stages * 9e-6 * kWgmmaStageK * (rows / 2 + tokens * token_bytes);

  const double results = 1e-3 * rows * tokens, share = 1.0 / plan.k_split;
  const double start = plan.x_pass ? 0 : 0.4;  // a first pass hides it
  const double ends =
      start + waves * (1.6 + 0.034 * results * share + (teams > 1 ? 0.018 * results * teams : 0));
  const double exchange = plan.k_split > 1 ? 0.4 + 0.18 * results * (1 - share) : 0;
  // The widest grouped tile has few warps to hide behind when it shrinks.
  const double shrunk = p.grouped && tokens < 0.7 * plan.tile.tokens && rows == 128 ? 1.12 : 1;
  // Sharing saves power, which limits only long products.
  const double sharing = !plan.share_x ? 1 : exact_waves > 2 ? 0.98 : 1.01;
  return shrunk * sharing * (slowest(multiply, copy, weight_read_us(p, card)) + ends + exchange);
}

}  // namespace

float estimate_us(const Product& p, const Plan& plan, const Card& card) {
  const auto product_us = plan.kernel == Kernel::gemv     ? gemv_us
                          : plan.kernel == Kernel::skinny ? skinny_us
                          : plan.kernel == Kernel::tiny   ? tiny_us
                          : plan.kernel == Kernel::mma    ? mma_us
                                                          : wgmma_us;
  return norm_pass_us(p, plan) + x_pass_us(p, plan, card) + product_us(p, plan, card);
}

}  // namespace fp4::cuda
