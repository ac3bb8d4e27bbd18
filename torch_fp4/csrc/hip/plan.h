// Chooses torch's matmul for a GEMM, or else the instance of gemm/kernel.h and the split-K factor.
// This is host code that needs no GPU.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/plan_query.h"
#include "core/slabs.h"

namespace fp4::hip {

constexpr int kWaveSize = 64;
constexpr int kBlockWaves = 4;  // one for each SIMD of a compute unit
constexpr int kBlockThreads = kBlockWaves * kWaveSize;
constexpr int kChiplets = 8;

// A lane holds a piece: 32 consecutive elements of one row. A wave holds a fragment: a group of 16
// rows by one step, which is 128 of k.
constexpr int kPieceK = 32;
constexpr int kGroupRows = 16;
constexpr int kStepPieces = kWaveSize / kGroupRows;
constexpr int kStepK = kStepPieces * kPieceK;

struct Card {
  int gfx;  // 942 or 950
  int compute_units;
};

constexpr Card card_of(const PlanQuery& query) {
  return {int(query.capability), int(query.sm_count)};
}

enum class Unit : uint8_t {
  scaled,  // gfx950's block-scaled MFMA, on MXFP4 codes as they are
  bf16,    // the bfloat16 MFMA, on dequantised values
};

// How x reaches LDS. The first two need k to be whole pieces.
enum class Feed : uint8_t {
  bfloat16,  // through the block's registers, where it is quantised for the scaled unit
  packed,    // likewise, and is dequantised for the bf16 unit
  staged,    // a pass of its own makes fragments of any x, and blocks copy them directly
};

// What a block works on. Its waves divide the weight rows, or else the steps of each stage.
struct Tile {
  int rows, tokens;
  int steps;  // in a stage: what lies between two barriers
  bool waves_split_k;

  constexpr int token_groups() const { return tokens / kGroupRows; }
  constexpr int wave_row_groups() const {
    return rows / kGroupRows / (waves_split_k ? 1 : kBlockWaves);
  }
  constexpr int wave_steps() const { return steps / (waves_split_k ? kBlockWaves : 1); }
  constexpr bool operator==(const Tile&) const = default;
};

struct Variant {
  Unit unit;
  Feed feed;
  Tile tile;

  constexpr bool operator==(const Variant&) const = default;
};

// Every kernel that is built; those of the bf16 unit, for both formats.
inline constexpr Variant kVariants[] = {
    {Unit::scaled, Feed::bfloat16, {16, 16, 4, true}},
    {Unit::scaled, Feed::bfloat16, {32, 16, 4, true}},
    {Unit::scaled, Feed::bfloat16, {64, 16, 4, false}},
    {Unit::scaled, Feed::bfloat16, {128, 32, 4, false}},
    {Unit::scaled, Feed::packed, {32, 16, 4, true}},
    {Unit::scaled, Feed::packed, {64, 32, 4, false}},
    {Unit::scaled, Feed::staged, {64, 16, 4, false}},
    {Unit::scaled, Feed::staged, {64, 64, 4, false}},
    {Unit::scaled, Feed::staged, {128, 128, 2, false}},
    {Unit::bf16, Feed::bfloat16, {32, 16, 4, true}},
    {Unit::bf16, Feed::bfloat16, {64, 16, 4, false}},
    {Unit::bf16, Feed::packed, {64, 16, 4, true}},
    {Unit::bf16, Feed::staged, {64, 16, 4, false}},
    {Unit::bf16, Feed::staged, {64, 64, 2, false}},
    {Unit::bf16, Feed::staged, {128, 128, 1, false}},
};

struct Plan {
  Variant variant;
  int parts;  // the bfloat16 values whose sum is one element of x; each repeats the weight's step
  int64_t token_tiles;  // in a slice of x; with groups, the most that any offsets could need
  int64_t row_tiles, stages;
  int k_split;  // blocks that share a tile; above 1, a second launch adds their sums
  int64_t blocks;

  constexpr int64_t stages_per_block() const { return ceil_div(stages, k_split); }
};

// The plan with the lowest estimate: among those that have the forced words (core/plan_words.h),
// or among all if none of those can serve. The product has weights: k > 0 and slices > 0.
Plan choose_plan(const Product& p, const Card& card);

// Whole fours for the epilogue, and aligned rows of sums for the vendor's library.
constexpr int kSlabRowStep = 8;

// The slabs, if the product goes to torch's matmul and so needs no `Plan`. It has weights. Forcing
// the word "matmul" takes it there at any size, and "rows=" and "tokens=" then ask for smaller
// slabs.
std::optional<Slabs> choose_matmul(const Product& p);

// For example "matmul rows=8192 tokens=2048 blocks=2", where blocks counts the calls to torch.
std::string describe(const Slabs& slabs, const Product& p);

// For example "scaled x=bfloat16 rows=64 tokens=16".
std::string name_of(const Variant& variant);

// The name, and for example " k_split=7 blocks=231".
std::string describe(const Plan& plan);

constexpr bool has_unit(const Card& card, Unit unit) {
  return unit == Unit::bf16 || card.gfx == 950;
}

// "matmul", and then the name of each variant that the card can run.
std::vector<std::string> list_kernels(const Card& card);

}  // namespace fp4::hip
