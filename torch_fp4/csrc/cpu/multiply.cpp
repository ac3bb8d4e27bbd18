// Splits a product into tiles. A pass expands some bands of x to float32, then the threads share
// the tiles of those bands. No sum is split between threads and the method depends on a band's
// height alone, so any thread count gives the same bits.
#include <algorithm>
#include <vector>

#include "cpu/backend.h"
#include "cpu/bands.h"
#include "cpu/kernels/floats.h"
#include "cpu/norm.h"
#include "cpu/parallel.h"

namespace fp4::cpu {
namespace {

// Expanded x that one pass holds, unless a single band is larger.
constexpr int64_t kPassBytes = 4 << 20;
// Fewer multiply-adds than this take less time than waking another thread.
constexpr double kMinProductsPerThread = 1 << 17;
// Enough that threads which finish early find more to do.
constexpr int kTilesPerThread = 8;

// Collects bands until their rows fill the scratch memory, and then multiplies them.
class Pass {
 public:
  Pass(const Product& product, const Context& context)
      : product_(product),
        context_(context),
        kernels_(select_kernels(product.format)),
        row_floats_(round_up(std::max<int64_t>(product.k, 1), kSpanElements)) {
    const int64_t all_rows = slices_of_x(product) * product.m;
    max_rows_ = std::clamp<int64_t>(kPassBytes / sizeof(float) / row_floats_,
                                    std::min<int64_t>(product.m, kBlockedTileRows), all_rows);
    x_ = static_cast<float*>(context.scratch.allocate(max_rows_ * row_floats_ * sizeof(float)));
  }

  void add(const Band& band) {
    if (rows_ + band.m_count > max_rows_) flush();
    bands_.push_back({band, rows_});
    rows_ += band.m_count;
  }

  void flush() {
    if (bands_.empty()) return;
    expand_x();
    multiply_tiles();
    bands_.clear();
    rows_ = 0;
  }

 private:
  struct HeldBand : Band {
    int64_t first_row;  // of the pass
  };

  // Only the direct method's order of summation depends on the band's height.
  const Method& method(const Band& band) const {
    const bool direct = band.m_count <= kDirectTileRows && !product_.batch_invariant;
    return direct ? kernels_.direct : kernels_.blocked;
  }

  float* x_of(const HeldBand& band) const { return x_ + band.first_row * row_floats_; }

  void expand_x() const {
    for_each_span(context_, 1, rows_, product_.k, [&](const Span& span) {
      const HeldBand& band =
          std::ranges::upper_bound(bands_, span.row, {}, &HeldBand::first_row)[-1];
      const int64_t row = span.row - band.first_row;
      method(band).expand_x(product_, {band.slice, band.m_begin + row, span.k_begin, span.k_count},
                            x_of(band) + span.k_begin * band.m_count + row * kSpanElements);
    });
  }

  void multiply_tiles() const {
    const int64_t n = product_.n;
    const double products = double(rows_ * n) * double(product_.k + 1);
    const int threads =
        int(std::clamp<double>(products / kMinProductsPerThread, 1, std::max(context_.threads, 1)));
    // Sized for the tallest band, so that a crowded group does not leave one thread working alone.
    const Band tallest = std::ranges::max(bands_, {}, &Band::m_count);
    const int64_t wanted_tiles =
        ceil_div(int64_t(threads) * kTilesPerThread * tallest.m_count, rows_);
    const int64_t columns = std::min<int64_t>(
        round_up(ceil_div(n, wanted_tiles), method(tallest).column_multiple), kTileColumns);
    const int64_t tiles_per_band = ceil_div(n, columns);

    for_each_task(context_, threads, bands_.size() * tiles_per_band, [&](int64_t task) {
      const HeldBand& band = bands_[task / tiles_per_band];
      const int64_t n_begin = task % tiles_per_band * columns;
      const int n_count = int(std::min(columns, n - n_begin));
      method(band).multiply(product_,
                            {band.slice, band.m_begin, n_begin, band.m_count, n_count, x_of(band)});
    });
  }

  const Product& product_;
  const Context& context_;
  const Kernels& kernels_;
  const int64_t row_floats_;
  int64_t max_rows_, rows_ = 0;
  float* x_;
  std::vector<HeldBand> bands_;
};

// Only a grouped product has such rows, and its `out` is contiguous.
void zero_rows_from(int64_t first, const Product& product) {
  const int64_t row_bytes = result_columns(product) * bytes_per_element(product.out.dtype);
  memset(static_cast<uint8_t*>(product.out.data) + first * row_bytes, 0,
         (product.m - first) * row_bytes);
}

}  // namespace

void multiply(const Product& product, const Context& context) {
  if (product.norm) return multiply(normalize_x(product, context), context);
  Pass pass(product, context);
  const int64_t end = for_each_band(product, [&](const Band& band) { pass.add(band); });
  pass.flush();
  if (end < product.m) zero_rows_from(end, product);
}

}  // namespace fp4::cpu
