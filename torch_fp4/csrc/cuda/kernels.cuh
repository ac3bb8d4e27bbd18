// The launchers. Each shares a file with its kernel.
#pragma once

#include "cuda/common/launch.cuh"

namespace fp4::cuda {

void launch_gemv(const Product& p, const Plan& plan, const Queue& queue);
void launch_skinny(const Product& p, const Plan& plan, const Queue& queue);
void launch_tiny(const Product& p, const Plan& plan, const Queue& queue);
void launch_mma(const Product& p, const Plan& plan, const Queue& queue);
void launch_mma_async(const Product& p, const Plan& plan, Scratch& scratch, const Queue& queue);
void launch_wgmma(const Product& p, const Plan& plan, Scratch& scratch, const Queue& queue);
// x's rows end at `x_k`, and count as zeros from there on.
void launch_wgmma_direct(const Product& p, int64_t x_k, const Plan& plan, const Queue& queue);
void launch_wgmma_fp8(const Product& p, const Plan& plan, Scratch& scratch, const Queue& queue);
void launch_wgmma_lossy(const Product& p, const Plan& plan, Scratch& scratch, const Queue& queue);
void launch_wgmma_w8(const Product& p, const Plan& plan, const Queue& queue);
void launch_matmul(const Product& p, const Plan& plan, Scratch& scratch, Matmul& matmul,
                   const Queue& queue);

constexpr int kFinishColumns = 4;

// Sums that still lack the epilogue, as [terms, slices, tokens, row_length]. The weight's rows are
// in the kernels' order, and padded to a multiple of kFinishColumns.
struct PartialSums {
  float* data;
  int64_t terms, slices, tokens, row_length;

  size_t bytes() const { return sizeof(float) * terms * slices * tokens * row_length; }
  FP4_INLINE float* at(int64_t term, int64_t slice, int64_t token) const {
    return data + ((term * slices + slice) * tokens + token) * row_length;
  }
};

// Where a window of a product begins.
struct Corner {
  int64_t slice = 0, token = 0, row = 0;
};
void launch_finish(const Product& p, const PartialSums& sums, const Corner& corner,
                   const Queue& queue);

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

// The same dense product with x as its bfloat16 values, in scratch memory. If x has parts, all the
// slices of one part come before those of the next.
Product widen_x(const Product& p, Scratch& scratch, const Queue& queue);

// The product that `after_w_pass` describes, in scratch memory.
Product align_operands(const Product& p, const Plan& plan, Scratch& scratch, const Queue& queue);

}  // namespace fp4::cuda
