// All that the planner knows of a kernel. Each has a file in kernels/.
#pragma once

#include <functional>
#include <span>

#include "cuda/plan/costs.h"
#include "cuda/plan/plan.h"

namespace fp4::cuda {

// What a kernel is asked: to offer each of its plans for this product on this card.
struct Search {
  const Product& p;
  const Card& card;
  bool thorough;  // also the tiles that do not suit the number of tokens
  std::function<void(const Plan&)> offer;

  // Up to 16 tokens always share one tile, so that the weight is read once. More take a tile of
  // at least a quarter of them, or of `most`. Only the smallest, of `fewest`, may be half empty.
  bool suits(Tile tile, int64_t tokens, int fewest, int most) const {
    const int64_t wanted = p.m <= 16 ? tokens : std::min<int64_t>(tokens / 4, most);
    return thorough || p.grouped ||
           (tile.tokens >= wanted && (tile.tokens == fewest || tile.tokens < 2 * tokens));
  }
};

struct Descriptor {
  const char* name;
  bool needs_hopper = false;
  bool takes_fp4_weights = true, takes_fp8_weights = false;
  // The order of a sum follows from the kernel and from how k is split, but not from the tile.
  // Kernels that have this choose the first two by the weight alone, when asked to.
  bool has_batch_invariance = false;
  std::span<const Tile> tiles = {};  // none if the tile follows from the product
  void (*offer_plans)(const Search&);
  double (*estimate_us)(const Product&, const Plan&, const Card&, const Costs&);

  bool runs_on(const Card& card) const { return !needs_hopper || card.has_wgmma(); }
  bool takes(bool fp8_weights) const { return fp8_weights ? takes_fp8_weights : takes_fp4_weights; }
};

extern const Descriptor kGemv, kTiny, kMma, kMmaAsync, kSkinny, kWgmma, kWgmmaDirect, kWgmmaFp8,
    kWgmmaLossy, kWgmmaW8, kMatmul;

// In the order of `Kernel`.
inline constexpr const Descriptor* kDescriptors[] = {
    &kGemv,        &kTiny,     &kMma,        &kMmaAsync, &kSkinny, &kWgmma,
    &kWgmmaDirect, &kWgmmaFp8, &kWgmmaLossy, &kWgmmaW8,  &kMatmul};

inline const Descriptor& descriptor_of(Kernel kernel) { return *kDescriptors[int(kernel)]; }

// Beyond this a size no longer fits the 32-bit indices of any kernel but mma.
constexpr int64_t kLargest = 1 << 29;

// What gemv asks of a product.
inline bool is_plain(const Product& p) {
  const int64_t largest =
      std::max({p.slices * p.n, slices_of_x(p) * p.m, p.k, p.w.row_stride, p.w.scales.row_stride});
  return p.w.layout == CodeLayout::row && p.k > 0 && has_whole_pieces(p) && largest < kLargest;
}

// Whether cp.async can copy a row's scales four at a time, from the aligned address before them.
inline bool has_scales_in_words(const Product& p) {
  const auto& scales = p.w.scales;
  return scales.layout == ScaleLayout::row || (scales.layout == ScaleLayout::blocked &&
                                               reinterpret_cast<uintptr_t>(scales.data) % 4 == 0);
}

// TMA also needs rows that do not overlap.
inline bool tma_reads_w(const Product& p) {
  return is_plain(p) && (p.n == 1 || p.w.row_stride >= p.k * bits_per_element(p.w.dtype) / 8);
}
inline bool tma_reads_x(const Product& p) { return p.m == 1 || p.x.row_stride >= 2 * p.k; }

// Under batch invariance, mma takes whatever wgmma does not.
inline bool wgmma_keeps_invariance(const Product& p, const Card& card) {
  return card.has_wgmma() && tma_reads_w(p) && p.k <= kLongestChain;
}

}  // namespace fp4::cuda
