// The shapes that the kernels are built in, on which they and the planner agree.
#pragma once

#include <algorithm>
#include <bit>
#include <iterator>

#include "core/problem.h"

namespace fp4::cuda {

enum class Kernel : uint8_t { gemv, tiny, mma, skinny, wgmma, wgmma_direct, wgmma_fp8 };

// The weight rows and tokens that a block works on at a time.
struct Tile {
  int rows, tokens;

  constexpr bool operator==(const Tile&) const = default;
};

constexpr int64_t kMaxGridSide = 65535;

// Tensor cores truncate their float32 sums, so the relative error grows by 1e-9 with each element
// of k. No sum stays in them for more elements than this.
constexpr int kLongestChain = 65536;

// The kinds of x that a kernel is built for. Conversions that it leaves out cost it no registers.
enum class Source {
  bfloat16,
  narrow,     // packed or FP8
  rounded,    // bfloat16 for Mxfp4Rounder
  quantized,  // any other float x that is quantised on the way
  wide,       // float16 or float32, in parts
};

constexpr Source source_of(const Product& p) {
  const bool is_bfloat16 = p.x.dtype == Dtype::bfloat16;
  if (p.quantize_x)
    return is_bfloat16 && p.format == Format::mxfp4 && !p.x.global_scale.data ? Source::rounded
                                                                              : Source::quantized;
  return is_bfloat16                        ? Source::bfloat16
         : bits_per_element(p.x.dtype) <= 8 ? Source::narrow
                                            : Source::wide;
}

// Whether its conversion takes many registers.
constexpr bool is_heavy(Source source) {
  return source == Source::quantized || source == Source::wide;
}

// How many bfloat16 values hold one element of x exactly.
constexpr int bfloat16_parts(const Product& p) {
  if (p.quantize_x) return 1;
  return p.x.dtype == Dtype::float32 ? 3 : p.x.dtype == Dtype::float16 ? 2 : 1;
}

constexpr int log2_of(unsigned power_of_two) { return std::bit_width(power_of_two) - 1; }

// For one slice of x, whatever the offsets are. Each of them may cut a tile in two.
constexpr int64_t most_token_tiles(const Product& p, int tokens) {
  return std::min(ceil_div(p.m, tokens) + (p.grouped ? p.slices : 0), p.m);
}

constexpr int kGemvMaxWarps = 32;
constexpr int kGemvWarpK = 1024;
constexpr int kGemvNormWarps = 2;  // for each stretch of k

constexpr int64_t gemv_row_pairs(const Product& p) {
  return p.w.scales.layout == ScaleLayout::blocked ? round_up(p.n, 128) / 2 : ceil_div(p.n, 2);
}

constexpr int kMmaWarpK = 128;
inline constexpr Tile kMmaTiles[] = {{16, 8}, {32, 8}, {64, 8}, {32, 16}, {64, 16}, {64, 32}};

// As many as have room for their registers. Zero means that the kernel is not built.
constexpr int mma_max_warps(Tile tile, Source source) {
  if (tile.tokens == 32) return source == Source::bfloat16 ? 4 : 0;
  const bool converts_twice = tile.tokens == 16 && source != Source::bfloat16;
  return tile.rows == 64 || is_heavy(source) || converts_twice ? 8 : 16;
}

constexpr int kTinyMaxWarps = 16;
// Warps along k come in fours, which gives each result's row and pair of tokens a thread.
constexpr int kTinyStretchStep = 4;
inline constexpr Tile kTinyTiles[] = {{16, 8}, {32, 8}, {32, 16}, {64, 16}};

constexpr bool tiny_takes(Source source) {
  return source == Source::bfloat16 || source == Source::rounded;
}

constexpr Tile kSkinnyTile = {16, 16};
constexpr int kSkinnyWarps = 16;
constexpr int kSkinnyWarpK = 256;
constexpr int kSkinnySlotTokens = 4;
constexpr int kSkinnyCarriedTiles = 8;  // whose sums can wait for the next span of k

// Where k is short, teams of consumers take the tiles in turn.
constexpr int skinny_teams(int k_split) { return std::min(kSkinnyWarps / k_split, 5); }

constexpr int kWgmmaStageK = 128;
// clang-format off
inline constexpr Tile kWgmmaTiles[] = {
    {64, 16},  {64, 32},  {64, 64},             {64, 128},
    {128, 16}, {128, 32}, {128, 64}, {128, 96}, {128, 128}, {128, 256},
    {192, 16}, {192, 32}, {192, 64},            {192, 128},
    {256, 16}, {256, 32}, {256, 64},            {256, 128}};
inline constexpr Tile kWgmmaDirectTiles[] = {
    {64, 16},  {64, 32},  {64, 48}, {64, 64}, {64, 96}, {64, 128},
    {128, 16}, {128, 32}, {128, 48},                    {128, 128}, {128, 192}, {128, 256},
                                                        {192, 128}, {192, 160}};
// clang-format on
inline constexpr Tile kWgmmaFp8Tiles[] = {{128, 128}, {128, 176}};
// Grouped products have tiles of their own, which shrink to fit what a group has left.
inline constexpr Tile kWgmmaGroupedTiles[] = {{192, 64}, {192, 128}};
inline constexpr Tile kWgmmaDirectGroupedTiles[] = {{128, 256}};

// The partial sums must fit in the ring.
constexpr int wgmma_max_split(Tile tile) { return tile.rows <= 128 && tile.tokens <= 64 ? 8 : 4; }

// Short tiles get several teams of warpgroups, to keep the schedulers busy.
constexpr int wgmma_teams(Tile tile) {
  return std::max((tile.tokens <= 64 ? 256 : 128) / tile.rows, 1);
}

// The wgmma kernel takes the parts of x as tokens of their own, in groups of eight.
constexpr int wgmma_parts(const Product& p) {
  return bfloat16_parts(p) == 3 ? 4 : bfloat16_parts(p);
}
constexpr int64_t wgmma_token_rows(const Product& p) {
  return wgmma_parts(p) == 1 ? p.m : round_up(p.m, 8) * wgmma_parts(p);
}

}  // namespace fp4::cuda
