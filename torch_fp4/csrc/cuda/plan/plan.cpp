// Asks each kernel for its plans, and picks the cheapest.
#include "cuda/plan/plan.h"

#include <cmath>
#include <limits>

#include "core/plan_words.h"
#include "cuda/plan/descriptor.h"

namespace fp4::cuda {
namespace {

bool is_aligned(const void* data, int64_t strides, int alignment) {
  return (reinterpret_cast<uintptr_t>(data) | strides) % alignment == 0;
}

void ask_kernels(const Search& search) {
  for (const Descriptor* kernel : kDescriptors) {
    if (kernel->runs_on(search.card) && (kernel->has_batch_invariance || !search.p.batch_invariant))
      kernel->offer_plans(search);
  }
}

std::vector<Plan> list_plans(const Product& p, const Card& card, bool thorough) {
  std::vector<Plan> plans;
  ask_kernels({p, card, thorough, [&](const Plan& plan) { plans.push_back(plan); }});
  return plans;
}

double norm_pass_us(const Product& p, const Plan& plan, const Costs& c) {
  if (!p.norm || applies_norm(p, plan)) return 0;
  return c.norm_pass_start_us + c.norm_pass_rate_us * 1e-6 * p.m * p.k;
}

}  // namespace

bool has_whole_pieces(const Product& p) {
  const auto& scales = p.w.scales;
  const int64_t is_sliced = p.slices > 1;
  return p.k % 32 == 0 && is_aligned(p.w.data, is_sliced * p.w.slice_stride | p.w.row_stride, 16) &&
         is_aligned(scales.data, is_sliced * scales.slice_stride | scales.row_stride,
                    32 / block_size(p.format));
}

std::vector<Plan> shortlisted_plans(const Product& p, const Card& card) {
  return list_plans(p, card, false);
}

double estimate_us(const Product& p, const Plan& plan, const Card& card, const Costs& costs) {
  return norm_pass_us(p, plan, costs) +
         descriptor_of(plan.kernel).estimate_us(p, plan, card, costs);
}

Plan choose_plan(const Product& p, const Card& card) {
  static constexpr Costs kCosts;
  Plan best = {};
  float least = std::numeric_limits<float>::infinity();
  const auto keep_best = [&](const Plan& plan) {
    if (const float us = estimate_us(p, plan, card, kCosts); us < least) best = plan, least = us;
  };
  if (const PlanWords words = forced_words(); !words.empty()) {
    for (const Plan& plan : list_plans(p, card, true))
      if (has_words(describe(plan), words)) keep_best(plan);
    if (std::isfinite(least)) return best;
  }
  ask_kernels({p, card, false, std::cref(keep_best)});  // by reference, it allocates nothing
  return best;
}

}  // namespace fp4::cuda
