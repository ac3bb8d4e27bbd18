#include "cuda/plan.h"

#include <algorithm>
#include <atomic>
#include <iterator>
#include <mutex>
#include <optional>
#include <set>
#include <sstream>

namespace fp4::cuda {
namespace {

// Beyond this a size no longer fits the 32-bit indices of any kernel but mma.
constexpr int64_t kLargest = 1 << 29;

bool is_aligned(const void* data, int64_t strides, int alignment) {
  return (reinterpret_cast<uintptr_t>(data) | strides) % alignment == 0;
}

// True if a piece of the weight is one 16-byte load, and its scales one more.
bool has_plain_weight(const Product& p) {
  const auto& scales = p.w.scales;
  return p.w.layout == CodeLayout::row && p.k > 0 && p.k % 32 == 0 &&
         is_aligned(p.w.data, p.w.slice_stride | p.w.row_stride, 16) &&
         is_aligned(scales.data, scales.slice_stride | scales.row_stride, 32 / block_size(p.format)) &&
         std::max({p.slices * p.n, p.slices * p.m, p.k, p.w.row_stride, scales.row_stride}) < kLargest;
}

template <class Visit>
void visit_gemv_plans(const Product& p, const Card& card, Visit visit) {
  if (p.m != 1 || p.x.dtype == Dtype::float32 || !has_plain_weight(p)) return;
  if (p.w.scales.layout == ScaleLayout::blocked && !is_aligned(p.w.scales.data, 0, 8)) return;
  const int64_t chunks = ceil_div(p.k, kGemvWarpK), pairs = gemv_row_pairs(p);
  const int k_split = chunks;
  if (chunks * bfloat16_parts(p) > kGemvMaxWarps || p.slices > 65535) return;
  // Two blocks to a multiprocessor. A short product leaves room for the next kernel's blocks, and a
  // long one runs best with fewer loads in flight.
  const int64_t blocks = std::max<int64_t>(2 * card.sm_count / p.slices, ceil_div(pairs * k_split, 4096));
  const int64_t steps = pairs * k_split / blocks;
  const int warps = bfloat16_parts(p) > 1 || steps < 40 ? 8 : steps > 200 && 12 % k_split == 0 ? 12 : 16;
  const int groups = std::clamp<int64_t>(warps / k_split, 1, pairs);
  visit(Plan{Kernel::gemv, {2 * groups, 1}, k_split, std::min(blocks, pairs / groups) * p.slices, false, 0});
}

template <class Visit>
void visit_mma_plans(const Product& p, const Card&, Visit visit) {
  for (const Tile& tile : kMmaTiles) {
    if (tile.tokens > 8 && tile.tokens >= 2 * p.m) continue;
    const int64_t blocks = p.slices * ceil_div(p.n, tile.rows) * ceil_div(p.m, tile.tokens);
    for (int warps = tile.rows / 16; warps <= mma_max_warps(tile); warps *= 2) {
      if (warps > tile.rows / 16 && warps / 2 * kMmaWarpK >= p.k) break;
      visit(Plan{Kernel::mma, tile, warps, blocks, false, 100.0f / warps});
      if (p.quantize_x && p.k > 0) visit(Plan{Kernel::mma, tile, warps, blocks, true, 200});
    }
  }
}

template <class Visit>
void visit_wgmma_plans(const Product& p, const Card& card, Visit visit) {
  if (card.capability != 90 || !has_plain_weight(p) || p.w.row_stride < p.k / 2) return;
  const auto visit_tile = [&](Kernel kernel, Tile tile) {
    const int parts = wgmma_parts(p);
    const bool x_pass = kernel != Kernel::wgmma_direct;
    const int64_t columns = p.slices * ceil_div(wgmma_token_rows(p), tile.tokens);
    const int64_t tiles = columns * ceil_div(p.n, tile.rows);
    if (tiles >= kLargest || tile.tokens % (8 * parts)) return;
    const bool persistent = wgmma_teams(kernel, tile) == 1;
    visit(Plan{kernel, tile, 1, persistent ? std::min<int64_t>(tiles, card.sm_count) : tiles, x_pass, 50});
    if (persistent && tile.tokens >= 64)
      visit(Plan{kernel, tile, 1, 2 * std::min<int64_t>(columns * ceil_div(p.n, 2 * tile.rows), card.sm_count / 2), x_pass, 50, true});
    for (int split = 2; split <= wgmma_max_split(tile) && tiles * split <= (split == 2 ? 132 : split == 3 ? 117 : split == 4 || split == 8 ? 120 : split == 5 ? 110 : 102) && split * kWgmmaStageK <= p.k; ++split)
      visit(Plan{kernel, tile, split, tiles * split, x_pass, 50});
  };
  for (const Tile& tile : kWgmmaTiles) visit_tile(Kernel::wgmma, tile);
  if (p.x.dtype == Dtype::bfloat16 && !p.quantize_x && (p.m == 1 || p.x.row_stride >= 2 * p.k))
    for (const Tile& tile : kWgmmaDirectTiles) visit_tile(Kernel::wgmma_direct, tile);
  if (p.format == Format::mxfp4 && (p.quantize_x || bits_per_element(p.x.dtype) <= 8))
    for (const Tile& tile : kWgmmaFp8Tiles) visit_tile(Kernel::wgmma_fp8, tile);
}

constexpr const char* kKernelNames[] = {"gemv", "mma", "wgmma", "wgmma_direct", "wgmma_fp8"};

std::string name_of(Kernel kernel, Tile tile) {
  return std::string(kKernelNames[int(kernel)]) + " rows=" + std::to_string(tile.rows) +
         " tokens=" + std::to_string(tile.tokens);
}

using Words = std::set<std::string>;

Words split(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

bool is_setting(const std::string& word) {
  const size_t digits = word.find('=') + 1;
  return split("rows= tokens= k_split= blocks= x_pass= share_x=").contains(word.substr(0, digits)) &&
         digits < word.size() && word.find_first_not_of("0123456789", digits) == word.npos;
}

std::atomic<bool> is_forced;  // spares other calls the lock
std::mutex forced_mutex;
Words forced_words;

std::optional<Plan> best_forced_plan(const Product& p, const Card& card) {
  const std::lock_guard lock(forced_mutex);
  std::optional<Plan> best;
  for (const Plan& plan : candidate_plans(p, card)) {
    if (std::ranges::includes(split(describe(plan)), forced_words) &&
        (!best || plan.estimate_us < best->estimate_us))
      best = plan;
  }
  return best;
}

}  // namespace

bool has_whole_pieces(const Product& p) {
  const auto& scales = p.w.scales;
  return p.k % 32 == 0 && is_aligned(p.w.data, p.w.slice_stride | p.w.row_stride, 16) &&
         is_aligned(scales.data, scales.slice_stride | scales.row_stride, 32 / block_size(p.format));
}

std::vector<Plan> candidate_plans(const Product& p, const Card& card) {
  std::vector<Plan> plans;
  const auto keep = [&](const Plan& plan) { plans.push_back(plan); };
  visit_gemv_plans(p, card, keep);
  visit_mma_plans(p, card, keep);
  visit_wgmma_plans(p, card, keep);
  return plans;
}

Plan choose_plan(const Product& p, const Card& card) {
  if (const auto forced = is_forced ? best_forced_plan(p, card) : std::nullopt) return *forced;
  const std::vector<Plan> plans = candidate_plans(p, card);
  return *std::min_element(plans.begin(), plans.end(), [](const Plan& a, const Plan& b) { return a.estimate_us < b.estimate_us; });
}

std::string describe(const Plan& plan) {
  return name_of(plan.kernel, plan.tile) + " k_split=" + std::to_string(plan.k_split) +
         " blocks=" + std::to_string(plan.blocks) + " x_pass=" + std::to_string(plan.x_pass) + " share_x=" + std::to_string(plan.share_x);
}

std::vector<std::string> list_kernels(int capability) {
  std::vector<std::string> names = {kKernelNames[int(Kernel::gemv)]};
  for (Tile tile : kMmaTiles) names.push_back(name_of(Kernel::mma, tile));
  if (capability != 90) return names;
  for (Tile tile : kWgmmaTiles) names.push_back(name_of(Kernel::wgmma, tile));
  for (Tile tile : kWgmmaDirectTiles) names.push_back(name_of(Kernel::wgmma_direct, tile));
  for (Tile tile : kWgmmaFp8Tiles) names.push_back(name_of(Kernel::wgmma_fp8, tile));
  return names;
}

bool force_plan(const std::string& text) {
  const Words words = split(text);
  for (const std::string& word : words)
    if (!is_setting(word) && !std::ranges::count(kKernelNames, word)) return false;
  const std::lock_guard lock(forced_mutex);
  forced_words = words;
  is_forced = !words.empty();
  return true;
}

}  // namespace fp4::cuda
