// Lists the plans that can serve a product, and picks the cheapest.
#include "cuda/plan/plan.h"

#include <limits>
#include <span>

namespace fp4::cuda {
namespace {

// Beyond this a size no longer fits the 32-bit indices of any kernel but mma.
constexpr int64_t kLargest = 1 << 29;

bool is_aligned(const void* data, int64_t strides, int alignment) {
  return (reinterpret_cast<uintptr_t>(data) | strides) % alignment == 0;
}

// What all kernels but mma ask of a product.
bool is_plain(const Product& p) {
  const int64_t largest =
      std::max({p.slices * p.n, slices_of_x(p) * p.m, p.k, p.w.row_stride, p.w.scales.row_stride});
  return p.w.layout == CodeLayout::row && p.k > 0 && has_whole_pieces(p) && largest < kLargest;
}

// A cluster lies within one of the chip's groups of multiprocessors, which not every size divides.
int multiprocessors_for_clusters(int size, const Card& card) {
  constexpr int kOf132[] = {132, 132, 117, 120, 110, 102, 105, 120};  // measured on an H100
  return card.sm_count * kOf132[size - 1] / 132;
}

template <class Visit>
class Planner {
 public:
  // Unless `thorough`, it leaves out tiles that are plainly wrong for the number of tokens.
  Planner(const Product& p, const Card& card, bool thorough, Visit visit)
      : p_(p), card_(card), thorough_(thorough), visit_(visit) {}

  void visit_all() const {
    const bool plain = is_plain(p_);
    const bool has_tma =
        plain && card_.capability == 90 && (p_.n == 1 || p_.w.row_stride >= p_.k / 2);
    if (p_.batch_invariant) return visit_invariant(has_tma);
    if (plain && (p_.m == 1 || p_.grouped)) visit_gemv();
    for (Tile tile : kTinyTiles) visit_tiny(tile);
    for (Tile tile : kMmaTiles) visit_mma(tile);
    if (!has_tma) return;
    visit_skinny();
    for (Tile tile : wgmma_tiles(Kernel::wgmma)) visit_wgmma(Kernel::wgmma, tile);
    if (source_of(p_) == Source::bfloat16 && (p_.m == 1 || p_.x.row_stride >= 2 * p_.k))
      for (Tile tile : wgmma_tiles(Kernel::wgmma_direct)) visit_wgmma(Kernel::wgmma_direct, tile);
    if (p_.format == Format::mxfp4 && (p_.quantize_x || bits_per_element(p_.x.dtype) <= 8))
      for (Tile tile : kWgmmaFp8Tiles) visit_wgmma(Kernel::wgmma_fp8, tile);
  }

 private:
  std::span<const Tile> wgmma_tiles(Kernel kernel) const {
    if (kernel == Kernel::wgmma)
      return p_.grouped ? std::span<const Tile>(kWgmmaGroupedTiles) : kWgmmaTiles;
    return p_.grouped ? std::span<const Tile>(kWgmmaDirectGroupedTiles) : kWgmmaDirectTiles;
  }

  // The order of a sum follows from the kernel and from how k is split, but not from the tile. So
  // these plans choose the first two by the weight alone.
  void visit_invariant(bool has_tma) const {
    if (!has_tma || p_.k > kLongestChain) {
      for (Tile tile : kMmaTiles) visit_mma(tile, 4);
      return;
    }
    const int split = invariant_split();
    for (Tile tile : wgmma_tiles(Kernel::wgmma))
      if (p_.grouped || wgmma_teams(tile) == 1) visit_wgmma(Kernel::wgmma, tile, split);
  }

  // What fills the card when tokens are few.
  int invariant_split() const {
    int split = 4;
    while (split > 1 && (split * ceil_div(p_.n, 192) > multiprocessors_for_clusters(split, card_) ||
                         split * 1024 > p_.k))
      split /= 2;
    return split;
  }

  // Up to 16 tokens always share one tile, so that the weight is read once. More take a tile of
  // at least a quarter of them, or of `most`. Only the smallest, of `fewest`, may be half empty.
  bool suits(Tile tile, int64_t tokens, int fewest, int most) const {
    const int64_t wanted = p_.m <= 16 ? tokens : std::min<int64_t>(tokens / 4, most);
    return thorough_ || p_.grouped ||
           (tile.tokens >= wanted && (tile.tokens == fewest || tile.tokens < 2 * tokens));
  }

  void visit_gemv() const {
    const int k_split = ceil_div(p_.k, kGemvWarpK), parts = bfloat16_parts(p_);
    const int64_t tokens = slices_of_x(p_) * p_.m;
    if (parts > 2 || k_split * parts > kGemvMaxWarps || tokens > kMaxGridSide) return;
    if (p_.w.scales.layout == ScaleLayout::blocked && !is_aligned(p_.w.scales.data, 0, 8)) return;
    // Of two blocks to a multiprocessor, one can make room for the next kernel early.
    // A block has a thread for each of its rows, and room for their sums.
    const int64_t pairs = gemv_row_pairs(p_);
    const int warps = parts > 1 ? 8 : 12 % k_split == 0 && 16 % k_split != 0 ? 12 : 16;
    const int per_sm = warps * parts == 8 ? 4 : 2;
    const int groups = std::clamp<int64_t>(warps / k_split, 1, pairs);
    const int64_t most_pairs = std::min(4096 / k_split, 16 * k_split * groups);
    const int64_t wave = std::max<int64_t>(per_sm * card_.sm_count / tokens, 1);
    const int64_t blocks = round_up(ceil_div(pairs, most_pairs), wave);
    visit_(Plan{Kernel::gemv, {2 * groups, 1}, k_split, std::min(blocks, pairs / groups) * tokens});
  }

  void visit_skinny() const {
    if (source_of(p_) != Source::bfloat16 || p_.w.scales.layout != ScaleLayout::row) return;
    if (!p_.grouped && p_.m > kSkinnyTile.tokens) return;
    const int64_t tiles = slices_of_x(p_) * most_token_tiles(p_, kSkinnyTile.tokens) *
                          ceil_div(p_.n, kSkinnyTile.rows);
    const int64_t warps = ceil_div(p_.k, kSkinnyWarpK), spans = ceil_div(warps, kSkinnyWarps);
    if (tiles * spans >= kLargest / kSkinnyWarps) return;
    visit_(Plan{Kernel::skinny, kSkinnyTile, int(ceil_div(warps, spans)),
                std::min<int64_t>(tiles, card_.sm_count)});
  }

  void visit_tiny(Tile tile) const {
    const int64_t k_split = round_up(ceil_div(p_.k, kMmaWarpK), kTinyStretchStep);
    if (k_split == 0 || k_split * tile.rows > 16 * kTinyMaxWarps) return;
    if (!tiny_takes(source_of(p_)) || p_.grouped || !has_whole_pieces(p_)) return;
    const int64_t columns = ceil_div(p_.m, tile.tokens);
    if (p_.n >= kLargest || std::max(columns, p_.slices) > kMaxGridSide) return;
    const int64_t blocks = p_.slices * columns * ceil_div(p_.n, tile.rows);
    if (suits(tile, p_.m, 8, 16)) visit_(Plan{Kernel::tiny, tile, int(k_split), blocks});
  }

  // Here and below, a `fixed_split` of zero means any.
  void visit_mma(Tile tile, int fixed_split = 0) const {
    if (!suits(tile, p_.m, 8, 16)) return;
    const int64_t blocks =
        slices_of_x(p_) * ceil_div(p_.n, tile.rows) * most_token_tiles(p_, tile.tokens);
    const auto visit_splits = [&](Source source, bool x_pass) {
      for (int warps = std::max(tile.rows / 16, fixed_split); warps <= mma_max_warps(tile, source);
           warps *= 2) {
        visit_(Plan{Kernel::mma, tile, warps, blocks, x_pass});
        if (fixed_split || warps * kMmaWarpK >= p_.k) break;
      }
    };
    const bool takes_pass =
        source_of(p_) != Source::bfloat16 && bfloat16_parts(p_) == 1 && p_.k > 0;
    visit_splits(source_of(p_), false);
    if (takes_pass) visit_splits(Source::bfloat16, true);
  }

  void visit_wgmma(Kernel kernel, Tile tile, int fixed_split = 0) const {
    if (p_.grouped) return visit_grouped_wgmma(kernel, tile);
    const int64_t tokens = wgmma_token_rows(p_);
    if (!suits(tile, tokens, 16, 96) || tile.tokens % (8 * wgmma_parts(p_)) != 0) return;
    const int64_t columns = p_.slices * ceil_div(tokens, tile.tokens);
    const int64_t tiles = columns * ceil_div(p_.n, tile.rows);
    if (tiles >= kLargest) return;

    const int teams = wgmma_teams(tile);
    const auto visit = [&](int split, int64_t blocks, bool share_x) {
      if (kernel != Kernel::wgmma_fp8 && p_.k > kLongestChain * split * teams) return;
      visit_(Plan{kernel, tile, split, blocks, kernel != Kernel::wgmma_direct, share_x});
    };
    if (fixed_split > 1) return visit(fixed_split, tiles * fixed_split, false);
    // Teams add up in the ring, which then cannot be filled for a next tile.
    visit(1, teams > 1 ? tiles : std::min<int64_t>(tiles, card_.sm_count), false);
    if (teams == 1 && tile.tokens >= 96 && card_.sm_count > 1) {
      const int64_t pairs = columns * ceil_div(p_.n, 2 * tile.rows);
      visit(1, 2 * std::min<int64_t>(pairs, card_.sm_count / 2), true);
    }
    if (fixed_split) return;
    for (int split = 2; split <= wgmma_max_split(tile) && split * kWgmmaStageK <= p_.k; ++split) {
      if (tiles * split <= multiprocessors_for_clusters(split, card_))
        visit(split, tiles * split, false);
    }
  }

  void visit_grouped_wgmma(Kernel kernel, Tile tile) const {
    // With parts, a tile starts at a multiple of eight tokens, which may cost a group one more.
    const int parts = wgmma_parts(p_);
    const int64_t tiles = ceil_div(p_.n, tile.rows) * most_token_tiles(p_, tile.tokens / parts);
    if (p_.k > kLongestChain || 2 * tiles >= kLargest) return;
    visit_(
        Plan{kernel, tile, 1, std::min<int64_t>(tiles, card_.sm_count), kernel == Kernel::wgmma});
  }

  const Product& p_;
  const Card& card_;
  bool thorough_;
  Visit visit_;
};

}  // namespace

bool has_whole_pieces(const Product& p) {
  const auto& scales = p.w.scales;
  const int64_t is_sliced = p.slices > 1;
  return p.k % 32 == 0 && is_aligned(p.w.data, is_sliced * p.w.slice_stride | p.w.row_stride, 16) &&
         is_aligned(scales.data, is_sliced * scales.slice_stride | scales.row_stride,
                    32 / block_size(p.format));
}

std::vector<Plan> candidate_plans(const Product& p, const Card& card) {
  std::vector<Plan> plans;
  Planner(p, card, true, [&](const Plan& plan) { plans.push_back(plan); }).visit_all();
  return plans;
}

Plan choose_plan(const Product& p, const Card& card) {
  if (const std::optional<Plan> forced = forced_plan(p, card)) return *forced;
  Plan best = {};
  float least = std::numeric_limits<float>::infinity();
  Planner(p, card, false, [&](const Plan& plan) {
    if (const float us = estimate_us(p, plan, card); us < least) best = plan, least = us;
  }).visit_all();
  return best;
}

}  // namespace fp4::cuda
