// Plans of gemm_matmul.cu. The tile is a slab of weight rows by a chunk of tokens.
#include "core/route_switch.h"
#include "core/slabs.h"
#include "cuda/plan/estimate.h"

namespace fp4::cuda {
namespace {

void offer_plans(const Search& search) {
  const Product& p = search.p;
  // A vendor's library may not let its first call be captured in a graph, as decoding needs.
  const bool is_allowed =
      routes::are_enabled() && p.m > (search.card.architecture.capability == 90 ? 256 : 64);
  if (!(is_allowed || search.thorough) || p.grouped || p.k == 0 || p.k > kLongestChain) return;
  // Under allow_fp16_accumulation, torch refuses float16 operands with a float32 result.
  if (source_of(p) == Source::float16) return;
  if (is_direct(source_of(p)) && !tma_reads_x(p)) return;  // torch would copy it
  const Slabs slabs = size_slabs(p, kSlabRowStep, x_parts(p));
  search.offer({Kernel::matmul,
                {slabs.rows, slabs.tokens},
                1,
                slabs.count_chunks(p),
                !is_direct(source_of(p))});
}

double matmul_us(const Product& p, const Plan& plan, const Card& card, const Costs& c) {
  const double weights = double(p.slices) * p.n * p.k, results = double(p.slices) * p.m * p.n;
  const double tensor = c.matmul_tensor_factor * tensor_us(p.n, p.slices * p.m, p.k, card);
  const double bytes = 2 * (weights + double(p.slices) * p.m * p.k) + 4 * results;
  const double multiply = x_parts(p) * slowest(tensor / card.sm_count, memory_us(bytes, card));
  const double passes =
      c.matmul_pass_factor * memory_us(2.56 * weights + (4 * x_parts(p) + 2) * results, card);
  return (plan.x_pass ? x_pass_us(p, 0, c) : 0) + plan.blocks * c.matmul_start_us + multiply +
         passes;
}

}  // namespace

const Descriptor kMatmul = {.name = "matmul", .offer_plans = offer_plans, .estimate_us = matmul_us};

}  // namespace fp4::cuda
