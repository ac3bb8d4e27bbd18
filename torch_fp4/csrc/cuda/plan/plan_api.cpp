// The planner as C functions, for _native/planner.py. They work in a build without CUDA too.
#include "cuda/plan/costs.h"
#include "cuda/plan/plan.h"

namespace fp4::cuda {
namespace {

// One on each line, and valid until this thread's next call.
const char* keep(const std::vector<std::string>& lines) {
  thread_local std::string kept;
  kept.clear();
  for (const std::string& line : lines) kept += line + "\n";
  return kept.c_str();
}

const char* keep(const std::vector<Plan>& plans) {
  std::vector<std::string> lines;
  for (const Plan& plan : plans) lines.push_back(describe(plan));
  return keep(lines);
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char* torch_fp4_describe_plan(const PlanQuery* query) {
  return keep(std::vector{choose_plan(query->product(), card_of(*query))});
}

const char* torch_fp4_shortlisted_plans(const PlanQuery* query) {
  return keep(shortlisted_plans(query->product(), card_of(*query)));
}

int torch_fp4_count_costs() { return sizeof(Costs) / sizeof(double); }

// Returns the number of shortlisted plans, and writes their estimates unless `estimates` is null.
// Null costs mean the library's own.
int torch_fp4_estimate_plans(const PlanQuery* query, const Costs* costs, double* estimates) {
  const Product p = query->product();
  const Card card = card_of(*query);
  const std::vector<Plan> plans = shortlisted_plans(p, card);
  for (size_t i = 0; estimates && i < plans.size(); ++i)
    estimates[i] = estimate_us(p, plans[i], card, costs ? *costs : Costs());
  return plans.size();
}

const char* torch_fp4_list_kernels(const PlanQuery* query) {
  return keep(list_kernels(card_of(*query)));
}

bool torch_fp4_force_plan(const char* words) { return force_plan(words); }

}  // extern "C"
#pragma GCC visibility pop

}  // namespace fp4::cuda
