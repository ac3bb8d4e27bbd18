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

// The same product with narrow or quantised x as its bfloat16 values, in scratch memory.
Product widen_x(const Product& p, Scratch& scratch, const Queue& queue);

}  // namespace fp4::cuda
