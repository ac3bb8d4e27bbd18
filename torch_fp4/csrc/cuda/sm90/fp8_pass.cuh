// The first pass of the kernels on the FP8 tensor cores.
#pragma once

#include "cuda/common/launch.cuh"

namespace fp4::cuda::sm90 {

// For a layer of experts. Token i of the pass is row i / `repeats` of x. It goes to `rows[i]`, or
// nowhere if that is negative. With no `repeats` it comes from `rows[i]` too.
struct RowMap {
  const int* rows = nullptr;
  int repeats = 0;
};

struct Fp8Operands {
  Product p;  // with x as FP8 in whole stages, and the rows' factors as the global scales
  const uint8_t* tops;
};

// Float x is normalised if there is a norm, and rounded to E4M3. MXFP4 x, packed or to be
// quantised, becomes E5M2 with no loss. `scratch` has `fp8_pass_bytes`.
Fp8Operands launch_fp8_pass(const Product& p, const RowMap& map, void* scratch, const Queue& queue);

inline Fp8Operands launch_fp8_pass(const Product& p, Scratch& scratch, const Queue& queue) {
  return launch_fp8_pass(p, {}, scratch.allocate(fp8_pass_bytes(p, slices_of_x(p) * p.m)), queue);
}

}  // namespace fp4::cuda::sm90
