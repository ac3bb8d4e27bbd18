#include "hip/plan.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <stdexcept>

#include "core/plan_words.h"
#include "core/route_switch.h"

namespace fp4::hip {
namespace {

constexpr int kMaxSplit = 16;
constexpr int64_t kMaxBlocks = std::numeric_limits<int32_t>::max();

// The cost model counts cycles of a compute unit. Its figures come from the cards' nominal rates
// and from instruction counts: none has been measured.
constexpr double kMemoryLatency = 1200;
constexpr double kExtraLaunch = 4500;
constexpr double kMemoryBytesPerCycle = 11;  // a compute unit's share
constexpr double kCacheBytesPerCycle = 48;
constexpr double kMfmaCycles = 16;
constexpr double kQuantizeCycles = 300;  // for a fragment
constexpr double kStoreCycles = 150;     // for 16 by 16 results

// The least m, n and k for torch's matmul. By the cards' nominal rates, the two passes then add at
// most about a third to its time. Whether it wins sooner has not been measured.
constexpr int64_t kLeastMatmulSide = 2048;
constexpr char kMatmulName[] = "matmul";

bool is_w4a4(const Product& p) { return p.quantize_x || p.x.dtype == Dtype::e2m1; }

bool fits_scaled_unit(const Product& p, const Card& card) {
  return has_unit(card, Unit::scaled) && p.format == Format::mxfp4 && is_w4a4(p);
}

// Unless k is divided, every tile adds a row's steps one by one in their order. The two units
// round differently, and the fused quantiser may flush subnormals that the staging pass keeps.
bool is_batch_invariant(const Variant& variant, const Product& p, const Card& card) {
  const bool scaled = variant.unit == Unit::scaled;
  return !variant.tile.waves_split_k && scaled == fits_scaled_unit(p, card) &&
         !(scaled && variant.feed == Feed::bfloat16);
}

bool can_serve(const Variant& variant, const Product& p, const Card& card) {
  const bool scaled = variant.unit == Unit::scaled;
  if (scaled && !fits_scaled_unit(p, card)) return false;
  if (p.batch_invariant && !is_batch_invariant(variant, p, card)) return false;
  if (variant.feed == Feed::staged) return true;
  if (p.k % kPieceK != 0) return false;
  if (variant.feed == Feed::packed) return p.x.dtype == Dtype::e2m1;
  // The conversion instruction divides by powers of two only, and so by no global scale.
  return p.x.dtype == Dtype::bfloat16 && p.quantize_x == scaled && !p.x.global_scale.data;
}

// Each group, and the rows past the last, may end in a tile of one token.
int64_t count_token_tiles(const Product& p, int tile_size) {
  const int64_t runs = p.grouped ? std::min(p.slices + 1, p.m) : 1;
  return runs + (p.m - runs) / tile_size;
}

Plan make_plan(const Variant& variant, const Product& p, int k_split) {
  const Tile tile = variant.tile;
  const bool is_wide = !is_w4a4(p) && p.x.dtype != Dtype::e4m3;
  const int parts = !is_wide || p.x.dtype == Dtype::bfloat16 ? 1
                    : p.x.dtype == Dtype::float16            ? 2
                                                             : 3;
  const int64_t token_tiles = count_token_tiles(p, tile.tokens);
  const int64_t row_tiles = ceil_div(p.n, tile.rows);
  const int64_t stages = ceil_div(parts * ceil_div(p.k, kStepK), tile.steps);
  const int64_t blocks = slices_of_x(p) * token_tiles * row_tiles * k_split;
  return {variant, parts, token_tiles, row_tiles, stages, k_split, blocks};
}

// What one stage keeps a compute unit busy for, by arithmetic or by its loads.
double stage_cycles(const Variant& variant, const Product& p, const Card& card) {
  const Tile tile = variant.tile;
  const bool scaled = variant.unit == Unit::scaled;
  const bool decodes_at_once = card.gfx == 950 && p.format == Format::mxfp4;
  const double decode = scaled ? 0 : decodes_at_once ? 80 : 300;
  const double multiply = kMfmaCycles * (scaled ? 1 : card.gfx == 950 ? 4 : 8);
  const double convert = variant.feed == Feed::packed               ? decode
                         : variant.feed == Feed::bfloat16 && scaled ? kQuantizeCycles
                                                                    : 0;
  const double arithmetic =
      tile.wave_steps() * tile.wave_row_groups() * (decode + tile.token_groups() * multiply) +
      tile.token_groups() * convert;
  const bool loads_codes = variant.feed == Feed::packed || (scaled && variant.feed == Feed::staged);
  const double bytes =
      tile.steps * kStepK * (0.5 * tile.rows + (loads_codes ? 0.5 : 2) * tile.tokens);
  return std::max(arithmetic, bytes / kCacheBytesPerCycle);
}

double estimate_cycles(const Plan& plan, const Product& p, const Card& card) {
  const Tile tile = plan.variant.tile;
  // Blocks that share a compute unit hide each other's latency, as far as their registers allow.
  const int64_t blocks_per_unit = ceil_div(plan.blocks, card.compute_units);
  const int64_t rounds = ceil_div(blocks_per_unit, tile.tokens > 32 ? 2 : 4);
  const double stage = stage_cycles(plan.variant, p, card);
  const double stores = kStoreCycles * tile.wave_row_groups() * tile.token_groups();
  const double busy = blocks_per_unit * (plan.stages_per_block() * stage + stores);
  const double waiting = rounds * (plan.stages_per_block() * kMemoryLatency + stage + stores);

  const double memory_rate = kMemoryBytesPerCycle * card.compute_units;
  const double weights = p.grouped ? std::min(p.slices, p.m) : p.slices;
  const double tokens = p.grouped ? plan.token_tiles * tile.tokens : p.slices * p.m;
  double cycles = std::max({busy, waiting, weights * p.n * p.k / 2 / memory_rate});
  if (plan.variant.feed == Feed::staged)
    cycles += kExtraLaunch + tokens * p.k * 2 * plan.parts / memory_rate;
  if (plan.k_split > 1)
    cycles += kExtraLaunch + tokens * p.n * plan.k_split * 2 * sizeof(float) / memory_rate;
  return cycles;
}

// The plan with the lowest estimate among those that have these words. It has no blocks if there
// is none.
Plan best_plan(const Product& p, const Card& card, const PlanWords& words) {
  // With groups, the second launch would have to search the offsets for every token.
  const int max_split = p.grouped || p.batch_invariant ? 1 : kMaxSplit;
  Plan best = {};
  double least = std::numeric_limits<double>::infinity();
  for (const Variant& variant : kVariants) {
    if (!can_serve(variant, p, card)) continue;
    for (int k_split = 1; k_split <= max_split; ++k_split) {
      const Plan plan = make_plan(variant, p, k_split);
      if (k_split > plan.stages || plan.blocks > kMaxBlocks) break;
      if ((k_split - 1) * plan.stages_per_block() >= plan.stages) continue;  // an empty block
      if (!words.empty() && !has_words(describe(plan), words)) continue;
      if (const double cycles = estimate_cycles(plan, p, card); cycles < least)
        best = plan, least = cycles;
    }
  }
  return best;
}

// Any other x would need a pass of its own. The vendor's order of summation changes with m.
bool fits_matmul(const Product& p) {
  const bool rows_are_apart = p.m == 1 || p.x.row_stride >= 2 * p.k;  // or torch would copy x
  return p.x.dtype == Dtype::bfloat16 && !p.quantize_x && rows_are_apart && !p.grouped &&
         !p.batch_invariant && p.k <= kLongestSlabRow;
}

// Lowers `size` to the number in a word that starts with `key`, if that is a multiple of `step`.
void shrink_to_forced(int& size, std::string_view key, int step, const PlanWords& words) {
  for (const std::string& word : words) {
    int asked = 0;
    if (word.starts_with(key))
      std::from_chars(word.data() + key.size(), word.data() + word.size(), asked);
    if (asked > 0 && asked % step == 0) size = std::min(size, asked);
  }
}

}  // namespace

std::optional<Slabs> choose_matmul(const Product& p) {
  if (!fits_matmul(p)) return std::nullopt;
  const PlanWords words = forced_words();
  const bool is_wanted =
      words.empty() ? routes::are_enabled() && std::min({p.m, p.n, p.k}) >= kLeastMatmulSide
                    : std::ranges::count(words, kMatmulName) > 0;
  if (!is_wanted) return std::nullopt;

  Slabs slabs = size_slabs(p, kSlabRowStep, 1);
  shrink_to_forced(slabs.rows, "rows=", kSlabRowStep, words);
  shrink_to_forced(slabs.tokens, "tokens=", 1, words);
  // The vendor's library does not promise 64-bit indices.
  if (slabs.tokens * (p.x.row_stride / 2.0) >= 0x1p31) return std::nullopt;
  if (!words.empty() && !has_words(describe(slabs, p), words)) return std::nullopt;
  return slabs;
}

Plan choose_plan(const Product& p, const Card& card) {
  Plan best = best_plan(p, card, forced_words());
  if (best.blocks == 0) best = best_plan(p, card, {});
  if (best.blocks == 0)
    throw std::runtime_error("torch_fp4: the product has more than 2^31 tiles. Split its batch.");
  return best;
}

std::string name_of(const Variant& variant) {
  constexpr const char* kFeeds[] = {" x=bfloat16", " x=packed", " x=staged"};
  return std::string(variant.unit == Unit::scaled ? "scaled" : "bf16") + kFeeds[int(variant.feed)] +
         " rows=" + std::to_string(variant.tile.rows) +
         " tokens=" + std::to_string(variant.tile.tokens);
}

std::string describe(const Plan& plan) {
  return name_of(plan.variant) + " k_split=" + std::to_string(plan.k_split) +
         " blocks=" + std::to_string(plan.blocks);
}

std::string describe(const Slabs& slabs, const Product& p) {
  return std::string(kMatmulName) + " rows=" + std::to_string(slabs.rows) +
         " tokens=" + std::to_string(slabs.tokens) +
         " blocks=" + std::to_string(slabs.count_chunks(p));
}

std::vector<std::string> list_kernels(const Card& card) {
  std::vector<std::string> names = {kMatmulName};
  for (const Variant& variant : kVariants)
    if (has_unit(card, variant.unit)) names.push_back(name_of(variant));
  return names;
}

}  // namespace fp4::hip
