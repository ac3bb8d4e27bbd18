// Plans of gemm_matmul.cu. The tile is a slab of weight rows by a chunk of tokens.
#include "cuda/plan/estimate.h"
#include "routes/choice.h"

namespace fp4::cuda {
namespace {

// On an H100, slabs that are small enough to stay in L2 lose as much in launches as they save.
constexpr int64_t kSlabBytes = 64 << 20, kSumBytes = 64 << 20;

// The fewest equal shares of at most about `most`.
int64_t share_of(int64_t size, int64_t most, int step) {
  return round_up(ceil_div(size, ceil_div(size, std::max<int64_t>(most / step, 1) * step)), step);
}

void offer_plans(const Search& search) {
  const Product& p = search.p;
  // A vendor's library may not let its first call be captured in a graph, as decoding needs.
  const bool is_allowed = routes::are_enabled() && p.m > (search.card.has_wgmma() ? 256 : 64);
  if (!(is_allowed || search.thorough) || p.grouped || p.k == 0 || p.k > kLongestChain) return;
  if (is_direct(source_of(p)) && !tma_reads_x(p)) return;  // torch would copy it
  // Whole tiles of the library's, unless one slab takes all.
  const auto cut = [](int64_t size, int64_t most, int step) {
    return size <= most ? round_up(size, step) : share_of(size, most, 256);
  };
  const int rows = cut(p.n, std::min<int64_t>(kSlabBytes / (2 * p.k), 1 << 16), kSlabRowStep);
  const int tokens = cut(p.m, kSumBytes / (sizeof(float) * x_parts(p) * rows), 1);
  search.offer({Kernel::matmul,
                {rows, tokens},
                1,
                p.slices * ceil_div(p.n, rows) * ceil_div(p.m, tokens),
                !is_direct(source_of(p))});
}

double matmul_us(const Product& p, const Plan& plan, const Card& card, const Costs& c) {
  const double weights = double(p.slices) * p.n * p.k, results = double(p.slices) * p.m * p.n;
  const double tensor = c.matmul_tensor_factor * tensor_us(p.n, p.slices * p.m, p.k, card);
  const double multiply =
      x_parts(p) * slowest(tensor / card.sm_count, memory_us(2 * weights + 4 * results, card));
  const double passes =
      c.matmul_pass_factor * memory_us(2.56 * weights + (4 * x_parts(p) + 2) * results, card);
  return (plan.x_pass ? x_pass_us(p, 0, c) : 0) + plan.blocks * c.matmul_start_us + multiply +
         passes;
}

}  // namespace

const Descriptor kMatmul = {.name = "matmul", .offer_plans = offer_plans, .estimate_us = matmul_us};

}  // namespace fp4::cuda
