// The shapes that the kernels are built in, on which they and the planner agree.
#pragma once

#include <algorithm>
#include <bit>
#include <iterator>

#include "core/problem.h"

namespace fp4::cuda {

enum class Kernel : uint8_t {
  gemv,
  tiny,
  mma,
  mma_async,
  skinny,
  wgmma,
  wgmma_direct,
  wgmma_fp8,
  wgmma_lossy,
  wgmma_w8,
  matmul
};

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
  float16,    // with NVFP4, whose values are exact in that type
  narrow,     // packed or FP8
  rounded,    // bfloat16 for Mxfp4Rounder
  quantized,  // any other float x that is quantised on the way
  wide,       // float32, or float16 with MXFP4, in parts
};

constexpr Source source_of(const Product& p) {
  const bool is_bfloat16 = p.x.dtype == Dtype::bfloat16;
  if (p.quantize_x)
    return is_bfloat16 && p.format == Format::mxfp4 && !p.x.global_scale.data ? Source::rounded
                                                                              : Source::quantized;
  if (p.x.dtype == Dtype::float16 && p.format == Format::nvfp4) return Source::float16;
  return is_bfloat16                        ? Source::bfloat16
         : bits_per_element(p.x.dtype) <= 8 ? Source::narrow
                                            : Source::wide;
}

// Whether the tensor cores take it as it is.
constexpr bool is_direct(Source source) {
  return source == Source::bfloat16 || source == Source::float16;
}

// The type of both of the tensor cores' operands.
constexpr Dtype operand_type(Source source) {
  return source == Source::float16 ? Dtype::float16 : Dtype::bfloat16;
}

// Whether its conversion takes many registers.
constexpr bool is_heavy(Source source) {
  return source == Source::quantized || source == Source::wide;
}

// How many values of the operand type hold one element of x exactly.
constexpr int x_parts(const Product& p) {
  return source_of(p) != Source::wide ? 1 : p.x.dtype == Dtype::float32 ? 3 : 2;
}

constexpr bool has_fp4_x(const Product& p) { return p.quantize_x || p.x.dtype == Dtype::e2m1; }
constexpr bool has_fp8_weights(const Product& p) { return p.w.dtype == Dtype::e4m3; }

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
  if (tile.tokens == 32) return is_direct(source) ? 4 : 0;
  const bool converts_twice = tile.tokens == 16 && !is_direct(source);
  return tile.rows == 64 || is_heavy(source) || converts_twice ? 8 : 16;
}

// clang-format off
inline constexpr Tile kAsyncTiles[] = {{64, 8}, {64, 16}, {64, 32},  {64, 64},
                                                          {128, 32}, {128, 64}, {128, 128}};
// clang-format on
constexpr int kAsyncWarps = 4;

// Each row has 16 bytes for its scales.
constexpr int async_stage_bytes(Tile tile, Dtype weights) {
  return tile.rows * (kMmaWarpK * bits_per_element(weights) / 8 + 16) + tile.tokens * kMmaWarpK * 2;
}

// The stages in its ring, which every card has room for. More than three take L1 from the scales.
constexpr int async_slots(Tile tile, Dtype weights) {
  return std::min(99 * 1024 / async_stage_bytes(tile, weights), 3);
}

// With FP8 weights, not even two stages of the largest tile fit.
constexpr bool async_takes(Tile tile, Dtype weights) { return async_slots(tile, weights) > 1; }

// How many tokens it takes at a time, if each result has several partial sums in scratch memory.
constexpr int64_t async_chunk_tokens(const Product& p, int partial_sums) {
  constexpr int64_t kMostBytes = 256 << 20, kStep = 128;
  return kMostBytes / (sizeof(float) * partial_sums * p.slices * p.n) / kStep * kStep;
}

constexpr int kTinyMaxWarps = 16;
// Warps along k come in fours, which gives each result's row and pair of tokens a thread.
constexpr int kTinyStretchStep = 4;
inline constexpr Tile kTinyTiles[] = {{16, 8}, {32, 8}, {32, 16}, {64, 16}};

constexpr bool tiny_takes(Source source) { return is_direct(source) || source == Source::rounded; }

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
inline constexpr Tile kWgmmaLossyTiles[] = {{128, 128}, {128, 192}, {128, 256}, {192, 192}};
inline constexpr Tile kWgmmaW8Tiles[] = {{64, 16},   {64, 32},   {64, 64},  {64, 128}, {128, 128},
                                         {128, 192}, {128, 256}, {256, 16}, {256, 64}};
// Grouped products have tiles of their own, which shrink to fit what a group has left.
inline constexpr Tile kWgmmaGroupedTiles[] = {{192, 64}, {192, 128}};
inline constexpr Tile kWgmmaDirectGroupedTiles[] = {{128, 256}};
inline constexpr Tile kWgmmaLossyGroupedTiles[] = {{128, 256}};

constexpr bool uses_fp8_cores(Kernel kernel) {
  return kernel == Kernel::wgmma_fp8 || kernel == Kernel::wgmma_lossy;
}

// The scratch memory of their first pass: x, and the terms of its rows and of the weight's.
constexpr int64_t fp8_pass_bytes(const Product& p, int64_t tokens) {
  return tokens * (round_up(p.k, kWgmmaStageK) + sizeof(float)) +
         p.slices * round_up(p.n, 2) * (1 + sizeof(float));
}

// Those tensor cores cut each product off 13 bits below the accumulator's leading one. Over this
// much of k, products of one sign lose about as much that way as a rounding to E4M3 can.
constexpr int kLongestFp8Chain = 4096;

// Whether `wgmma_lossy` has the registers to carry a sum from one such chain to the next.
constexpr bool carries_fp8_chains(Tile tile, bool grouped) { return tile.rows <= 128 && !grouped; }

// The partial sums must fit in the ring.
constexpr int wgmma_max_split(Tile tile) { return tile.rows <= 128 && tile.tokens <= 64 ? 8 : 4; }

// Short tiles get several teams of warpgroups, to keep the schedulers busy.
constexpr int wgmma_teams(Tile tile) {
  return std::max((tile.tokens <= 64 ? 256 : 128) / tile.rows, 1);
}

constexpr int kSlabRowStep = 8;  // cuBLAS is slow on rows of results that are not aligned

// The wgmma kernel takes the parts of x as tokens of their own, in groups of eight.
constexpr int wgmma_parts(const Product& p, Kernel kernel) {
  return kernel != Kernel::wgmma ? 1 : x_parts(p) == 3 ? 4 : x_parts(p);
}
constexpr int64_t wgmma_token_rows(const Product& p, Kernel kernel) {
  return wgmma_parts(p, kernel) == 1 ? p.m : round_up(p.m, 8) * wgmma_parts(p, kernel);
}

}  // namespace fp4::cuda
