// The GPU planners as C functions, for _native/planner.py. They work in a build without a GPU too.
#include "core/plan_words.h"
#include "cuda/plan/costs.h"
#include "cuda/plan/plan.h"
#include "hip/plan.h"

namespace fp4 {
namespace {

using Lines = std::vector<std::string>;

// Valid until this thread's next call.
const char* keep(const Lines& lines) {
  thread_local std::string kept;
  kept.clear();
  for (const std::string& line : lines) kept += line + "\n";
  return kept.c_str();
}

std::string describe_on_amd(const PlanQuery& query) try {
  const Product p = query.product();
  if (p.k == 0) return "reduce";
  if (const std::optional<Slabs> slabs = hip::choose_matmul(p)) return hip::describe(*slabs, p);
  return describe(choose_plan(p, hip::card_of(query)));
} catch (const std::exception& error) {
  return error.what();
}

// Between them, these have every word that a description can have.
Lines sample_descriptions() {
  constexpr cuda::Card kHopper = {.capability = 90, .sm_count = 0, .architecture = {}};
  Lines samples = cuda::list_kernels(kHopper, false);
  for (const std::string& name : cuda::list_kernels(kHopper, true)) samples.push_back(name);
  samples.push_back(describe(cuda::Plan()));
  for (const hip::Variant& variant : hip::kVariants) samples.push_back(name_of(variant));
  samples.push_back(describe(hip::Plan()));
  return samples;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* torch_fp4_describe_plan(const PlanQuery* query) {
  if (query->is_amd()) return keep({describe_on_amd(*query)});
  const std::optional<cuda::Plan> plan = choose_plan(query->product(), cuda::card_of(*query));
  return keep({plan ? describe(*plan) : "no kernel"});
}

const char* torch_fp4_list_kernels(const PlanQuery* query) {
  return keep(query->is_amd() ? list_kernels(hip::card_of(*query))
                              : list_kernels(cuda::card_of(*query), query->fp8_weights));
}

// Returns false, and changes nothing, if no description has one of the words.
bool torch_fp4_force_plan(const char* text) {
  static const Lines samples = sample_descriptions();
  const PlanWords words = split_words(text);
  for (const std::string& word : words)
    if (!is_plan_word(word, samples)) return false;
  force_words(words);
  return true;
}

// The rest serves to fit NVIDIA's cost model.

const char* torch_fp4_shortlisted_plans(const PlanQuery* query) {
  Lines lines;
  for (const cuda::Plan& plan : shortlisted_plans(query->product(), cuda::card_of(*query)))
    lines.push_back(describe(plan));
  return keep(lines);
}

int torch_fp4_count_costs() { return sizeof(cuda::Costs) / sizeof(double); }

// Returns the number of shortlisted plans, and writes their estimates unless `estimates` is null.
// Null costs mean the library's own.
int torch_fp4_estimate_plans(const PlanQuery* query, const cuda::Costs* costs, double* estimates) {
  const Product p = query->product();
  const cuda::Card card = cuda::card_of(*query);
  const std::vector<cuda::Plan> plans = shortlisted_plans(p, card);
  for (size_t i = 0; estimates && i < plans.size(); ++i)
    estimates[i] = estimate_us(p, plans[i], card, costs ? *costs : cuda::Costs());
  return plans.size();
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace fp4
