// The launchers. Each shares a file with its kernel.
#pragma once

#include "cuda/common/launch.cuh"

namespace fp4::cuda {

void launch_gemv(const Product& p, const Plan& plan, const Queue& queue);
void launch_skinny(const Product& p, const Plan& plan, const Queue& queue);
void launch_tiny(const Product& p, const Plan& plan, const Queue& queue);
void launch_mma(const Product& p, const Plan& plan, const Queue& queue);
void launch_wgmma(const Product& p, const Plan& plan, Scratch& scratch, const Queue& queue);
void launch_wgmma_direct(const Product& p, const Plan& plan, const Queue& queue);
void launch_wgmma_fp8(const Product& p, const Plan& plan, Scratch& scratch, const Queue& queue);

void launch_quantize(const Quantization& problem, const Queue& queue);
void launch_dequantize(const Dequantization& problem, const Queue& queue);

// Where a norm's pass writes x, in x's type. Zeros fill each row from k on.
struct NormedRows {
  uint8_t* data;
  int64_t row_bytes;
  bool for_wgmma = false;  // bfloat16 in the order of that kernel's own first pass
};
void launch_norm(const Product& p, const NormedRows& out, const Queue& queue);

// The same product with x normalised, in scratch memory.
Product normalize_x(const Product& p, Scratch& scratch, const Queue& queue);

// The same product with narrow or quantised x as its bfloat16 values, in scratch memory.
Product widen_x(const Product& p, Scratch& scratch, const Queue& queue);

}  // namespace fp4::cuda
