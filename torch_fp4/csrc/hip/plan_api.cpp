// The planner as C functions, for _native/planner.py. They work in a build without ROCm too.
#include "core/plan_query.h"
#include "hip/plan.h"

#define FP4_EXPORT extern "C" __attribute__((visibility("default")))

using namespace fp4;

static thread_local std::string answer;  // valid until this thread's next call

FP4_EXPORT const char* torch_fp4_hip_describe_plan(const PlanQuery* query) {
  const Product p = query->product();
  try {
    answer = p.k == 0
                 ? "reduce"
                 : describe(hip::choose_plan(p, {int(query->capability), int(query->sm_count)}));
  } catch (const std::exception& error) {
    answer = error.what();
  }
  return answer.c_str();
}

FP4_EXPORT const char* torch_fp4_hip_list_kernels(const PlanQuery* query) {
  answer.clear();
  for (const hip::Variant& variant : hip::kVariants) {
    if (has_unit({int(query->capability), 0}, variant.unit)) answer += name_of(variant) + "\n";
  }
  return answer.c_str();
}

FP4_EXPORT bool torch_fp4_hip_force_plan(const char* text) { return hip::force_plan(text); }
