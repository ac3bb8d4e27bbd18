// The planner as C functions, for _native/planner.py. They work in a build without ROCm too.
#include "hip/plan.h"

#define FP4_EXPORT extern "C" __attribute__((visibility("default")))

using namespace fp4;

static thread_local std::string answer;  // valid until this thread's next call

FP4_EXPORT const char* torch_fp4_hip_describe_plan(int64_t gfx, int64_t compute_units,
                                                   int64_t format, int64_t slices, int64_t m,
                                                   int64_t n, int64_t k, int64_t x_dtype,
                                                   int64_t quantize_x, int64_t /*scale_layout*/,
                                                   int64_t grouped, int64_t batch_invariant) {
  Product p;
  p.format = Format(format);
  p.slices = slices, p.m = m, p.n = n, p.k = k;
  p.quantize_x = quantize_x, p.grouped = grouped, p.batch_invariant = batch_invariant;
  p.x.dtype = Dtype(x_dtype);
  try {
    answer = k == 0 ? "reduce" : describe(hip::choose_plan(p, {int(gfx), int(compute_units)}));
  } catch (const std::exception& error) {
    answer = error.what();
  }
  return answer.c_str();
}

FP4_EXPORT const char* torch_fp4_hip_list_kernels(int64_t gfx) {
  answer.clear();
  for (const hip::Variant& variant : hip::kVariants) {
    if (has_unit({int(gfx), 0}, variant.unit)) answer += name_of(variant) + "\n";
  }
  return answer.c_str();
}

FP4_EXPORT bool torch_fp4_hip_force_plan(const char* text) { return hip::force_plan(text); }
