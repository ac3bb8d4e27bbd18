// Asks each kernel for its plans, and picks the cheapest.
#include "cuda/plan/plan.h"

#include <limits>

#include "core/plan_words.h"
#include "cuda/plan/estimate.h"

namespace fp4::cuda {
namespace {

bool is_aligned(const void* data, int64_t strides, int alignment) {
  return (reinterpret_cast<uintptr_t>(data) | strides) % alignment == 0;
}

void ask_each_kernel(const Search& search) {
  const Product& p = search.p;
  for (const Descriptor* kernel : kDescriptors) {
    if (kernel->runs_on(search.card) && kernel->takes(has_fp8_weights(p)) &&
        (kernel->has_batch_invariance || !p.batch_invariant))
      kernel->offer_plans(search);
  }
}

Product with_aligned_rows(Product p) {
  const int64_t k = round_up(p.k, 32), blocks = k / block_size(p.format);
  const auto lay_out = [&](Operand& operand, int64_t rows) {
    const int64_t bytes = k * bits_per_element(operand.dtype) / 8;
    operand = {nullptr,
               operand.dtype,
               CodeLayout::row,
               rows * bytes,
               bytes,
               {nullptr, ScaleLayout::row, rows * blocks, blocks},
               operand.global_scale};
  };
  lay_out(p.w, p.n);
  if (k != p.k) lay_out(p.x, p.m);
  p.k = k;
  return p;
}

double w_pass_bytes(const Product& p, const Plan& plan) {
  const double x_bytes = double(p.slices) * p.m * p.k * bits_per_element(p.x.dtype) / 8;
  return weight_bytes(p) + (w_pass_copies_x(p, plan) ? x_bytes : 0);
}

// A grouped product may use few of its slices, and would copy them all.
bool may_gain_from_w_pass(const Product& p, const Card& card) {
  const bool is_readable = has_whole_pieces(p) && p.w.layout == CodeLayout::row &&
                           (card.has_wgmma() || has_scales_in_words(p));
  return !is_readable && p.k > 0 && !p.grouped && !p.batch_invariant && !has_fp8_weights(p);
}

bool may_follow_w_pass(const Product& p, const Plan& plan) {
  constexpr double kMostCopiedBytes = 1 << 30;
  if (plan.kernel == Kernel::mma || plan.kernel == Kernel::matmul) return false;  // they need none
  if (plan.kernel == Kernel::wgmma_direct && !tma_reads_x(p)) return false;
  return w_pass_bytes(p, plan) <= kMostCopiedBytes;
}

void ask_kernels(const Search& search) {
  ask_each_kernel(search);
  if (!may_gain_from_w_pass(search.p, search.card)) return;
  const auto offer_after_pass = [&](Plan plan) {
    plan.w_pass = true;
    if (may_follow_w_pass(search.p, plan)) search.offer(plan);
  };
  ask_each_kernel(
      {with_aligned_rows(search.p), search.card, search.thorough, std::cref(offer_after_pass)});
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

double w_pass_us(const Product& p, const Plan& plan, const Card& card, const Costs& c) {
  const double bytes = w_pass_bytes(p, plan);
  const bool is_cached = 2 * bytes < 1e6 * card.architecture.l2_mb;
  return c.w_pass_start_us +
         (is_cached ? c.w_pass_cached_factor : c.w_pass_factor) * memory_us(2 * bytes, card);
}

}  // namespace

Product after_w_pass(const Product& p, const Plan& plan) {
  Product aligned = with_aligned_rows(p);
  if (!w_pass_copies_x(p, plan)) aligned.x = p.x;
  return aligned;
}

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
  const auto estimate = descriptor_of(plan.kernel).estimate_us;
  const int launches = 1 + plan.x_pass + plan.w_pass;
  return (card.capability < 90 ? launches * costs.serial_launch_us : 0) +
         norm_pass_us(p, plan, costs) +
         (plan.w_pass
              ? w_pass_us(p, plan, card, costs) + estimate(after_w_pass(p, plan), plan, card, costs)
              : estimate(p, plan, card, costs));
}

std::optional<Plan> choose_plan(const Product& p, const Card& card, bool on_torchs_stream) {
  static constexpr Costs kCosts;
  std::optional<Plan> best;
  float least = std::numeric_limits<float>::infinity();
  const auto keep_best = [&](const Plan& plan) {
    if (plan.kernel == Kernel::matmul && !on_torchs_stream) return;
    if (const float us = estimate_us(p, plan, card, kCosts); us < least) best = plan, least = us;
  };
  if (const PlanWords words = forced_words(); !words.empty()) {
    for (const Plan& plan : list_plans(p, card, true))
      if (has_words(describe(plan), words)) keep_best(plan);
    if (best) return best;
  }
  ask_kernels({p, card, false, std::cref(keep_best)});  // by reference, it allocates nothing
  return best;
}

}  // namespace fp4::cuda
