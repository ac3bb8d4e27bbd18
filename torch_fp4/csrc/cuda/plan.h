// Which kernel serves a product, and with which tiles. Host code that needs no GPU.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "core/problem.h"

namespace fp4::cuda {

struct Card {
  int capability;  // of the machine code that runs there: 90 for sm_90a, 80 for compute_80 PTX
  int sm_count;
};

enum class Kernel : uint8_t { gemv, mma, wgmma, wgmma_direct, wgmma_fp8 };

// The weight rows and tokens that a block works on at a time.
struct Tile {
  int rows, tokens;

  constexpr bool operator==(const Tile& other) const {
    return rows == other.rows && tokens == other.tokens;
  }
};

struct Plan {
  Kernel kernel;
  Tile tile;
  int k_split;  // among a block's warps in gemv and mma, among a cluster's blocks in wgmma
  int64_t blocks;
  bool x_pass;  // x is converted by a pass of its own, not inside the product's launch
  float estimate_us;
  bool share_x = false;  // pairs of blocks copy each token once for both
};

// Every plan that can serve the product on this card.
std::vector<Plan> candidate_plans(const Product& p, const Card& card);

// The candidate with the lowest estimate, among those that match the forced plan if any does.
Plan choose_plan(const Product& p, const Card& card);

// For example "wgmma rows=128 tokens=64 k_split=2 blocks=64 x_pass=0".
std::string describe(const Plan& plan);

// Each kernel and tile that a card can run, as the first words of a description.
std::vector<std::string> list_kernels(int capability);

// Forces the plans whose description has all these words, in every thread; no words end that.
// Returns false, and changes nothing, if they are not the words of a description.
bool force_plan(const std::string& words);

// What the planner and the kernels agree on.

// How many bfloat16 values hold one element of x exactly.
constexpr int bfloat16_parts(const Product& p) {
  if (p.quantize_x) return 1;
  return p.x.dtype == Dtype::float32 ? 3 : p.x.dtype == Dtype::float16 ? 2 : 1;
}

// True if a piece of the weight is one aligned load, and its scales one more.
bool has_whole_pieces(const Product& p);

constexpr int64_t kMaxGridSide = 65535;

constexpr int kGemvMaxWarps = 32;
constexpr int kGemvWarpK = 1024;

constexpr int64_t gemv_row_pairs(const Product& p) {
  return p.w.scales.layout == ScaleLayout::blocked ? round_up(p.n, 128) / 2 : ceil_div(p.n, 2);
}

constexpr int kMmaWarpK = 128;
inline constexpr Tile kMmaTiles[] = {{16, 8}, {32, 8}, {64, 8}, {32, 16}, {64, 16}, {64, 32}};

constexpr int mma_max_warps(Tile tile) {
  const int size = tile.rows * tile.tokens;
  return size <= 512 && tile.rows < 64 ? 16 : size <= 1024 ? 8 : 4;
}

constexpr int kWgmmaStageK = 128;
inline constexpr Tile kWgmmaTiles[] = {
    {64, 16}, {128, 16}, {192, 16}, {256, 16}, {64, 32}, {128, 32}, {192, 32}, {256, 32}, {256, 48}, {64, 64}, {128, 64}, {192, 64}, {256, 64},
    {128, 96}, {256, 96}, {64, 128}, {128, 128}, {192, 128}, {256, 128}, {128, 192}, {128, 256}};
inline constexpr Tile kWgmmaDirectTiles[] = {
    {64, 16}, {128, 16}, {192, 16}, {256, 16}, {64, 32}, {128, 32}, {256, 32}, {64, 48}, {128, 48}, {64, 64}, {128, 64}, {192, 64}, {256, 64},
    {64, 96}, {128, 96}, {64, 128}, {128, 128}, {192, 128}, {128, 192}, {128, 256}};
inline constexpr Tile kWgmmaFp8Tiles[] = {{128, 128}, {128, 176}};

// The partial sums must fit in the ring.
constexpr int wgmma_max_split(Tile tile) { return tile.rows <= 128 && tile.tokens <= 64 ? 8 : 4; }

// Short tiles get several teams of warpgroups, to keep the schedulers busy.
constexpr int wgmma_teams(Kernel kernel, Tile tile) {
  if (kernel == Kernel::wgmma_fp8) return 1;
  return std::max((tile.tokens <= 64 ? 256 : 128) / tile.rows, 1);
}

// The wgmma kernel takes the parts of x as tokens of their own, in groups of eight.
constexpr int wgmma_parts(const Product& p) { return bfloat16_parts(p) == 3 ? 4 : bfloat16_parts(p); }
constexpr int64_t wgmma_token_rows(const Product& p) {
  return wgmma_parts(p) == 1 ? p.m : round_up(p.m, 8) * wgmma_parts(p);
}

}  // namespace fp4::cuda
