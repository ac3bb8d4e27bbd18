// Splits a product into tiles. Each slice of x is cut into bands of rows; a pass expands some
// bands to float32, then the threads share the tiles of those bands. No sum is split between
// threads and the route depends on m alone, so any thread count gives the same bits.
#include <algorithm>

#include "cpu/backend.h"
#include "cpu/kernels.h"
#include "cpu/parallel.h"

namespace fp4::cpu {
namespace {

// Expanded x that one pass holds, unless a single band is larger.
constexpr int64_t kPassBytes = 4 << 20;
// Fewer multiply-adds than this take less time than waking another thread.
constexpr double kMinProductsPerThread = 1 << 17;
// Enough that threads which finish early find more to do.
constexpr int kTilesPerThread = 8;

struct Plan {
  int threads;
  int band_rows, tile_columns;
  int64_t bands_per_slice, bands, bands_per_pass, tiles_per_band;
  int64_t band_floats;
};

Plan make_plan(const Product& product, int available_threads) {
  Plan plan;
  const double products = double(product.slices * product.m * product.n) * double(product.k + 1);
  plan.threads = int(std::clamp<double>(products / kMinProductsPerThread, 1, available_threads));

  // Bands of equal height: a last one of few rows would decode the whole weight for little use.
  plan.band_rows = int(ceil_div(product.m, ceil_div(product.m, kBlockedTileRows)));
  plan.bands_per_slice = ceil_div(product.m, plan.band_rows);
  plan.bands = product.slices * plan.bands_per_slice;
  plan.band_floats = plan.band_rows * round_up(std::max<int64_t>(product.k, 1), kSpanElements);
  plan.bands_per_pass =
      std::clamp<int64_t>(kPassBytes / sizeof(float) / plan.band_floats, 1, plan.bands);

  const int64_t wanted_tiles = ceil_div(plan.threads * kTilesPerThread, plan.bands_per_pass);
  plan.tile_columns = int(std::min<int64_t>(
      round_up(ceil_div(product.n, wanted_tiles), kTileColumnMultiple), kTileColumns));
  plan.tiles_per_band = ceil_div(product.n, plan.tile_columns);
  return plan;
}

struct Band {
  int64_t slice, m_begin;
  int m_count;
};

Band locate_band(const Product& product, const Plan& plan, int64_t index) {
  const int64_t m_begin = index % plan.bands_per_slice * plan.band_rows;
  return {index / plan.bands_per_slice, m_begin,
          int(std::min<int64_t>(plan.band_rows, product.m - m_begin))};
}

}  // namespace

void multiply(const Product& product, const Context& context) {
  const Kernels& kernels = select_kernels(product.format);
  const Plan plan = make_plan(product, std::max(context.threads, 1));
  const Route& route = product.m <= kDirectTileRows ? kernels.direct : kernels.blocked;
  float* const x = static_cast<float*>(
      context.scratch.allocate(plan.bands_per_pass * plan.band_floats * sizeof(float)));

  for (int64_t first_band = 0; first_band < plan.bands; first_band += plan.bands_per_pass) {
    const int64_t bands = std::min(plan.bands_per_pass, plan.bands - first_band);

    // Here a span's slice counts the bands of this pass, and its row counts from the band's top.
    for_each_span(context, bands, plan.band_rows, product.k, [&](const Span& span) {
      const Band band = locate_band(product, plan, first_band + span.slice);
      if (span.row >= band.m_count) return;
      route.expand_x(product, {band.slice, band.m_begin + span.row, span.k_begin, span.k_count},
                     x + span.slice * plan.band_floats + span.k_begin * band.m_count +
                         span.row * kSpanElements);
    });

    for_each_task(context, plan.threads, bands * plan.tiles_per_band, [&](int64_t task) {
      const int64_t band_in_pass = task / plan.tiles_per_band;
      const Band band = locate_band(product, plan, first_band + band_in_pass);
      const int64_t n_begin = task % plan.tiles_per_band * plan.tile_columns;
      const int n_count = int(std::min<int64_t>(plan.tile_columns, product.n - n_begin));
      route.multiply(product, {band.slice, band.m_begin, n_begin, band.m_count, n_count,
                               x + band_in_pass * plan.band_floats});
    });
  }
}

}  // namespace fp4::cpu
