// The launchers. Each is defined in the file of its kernel.
#pragma once

#include "hip/common/epilogue.h"
#include "hip/common/launch.h"
#include "hip/plan.h"

namespace fp4::hip {

// Both need k > 0, and run the plan's pass over x first if it has one.
void launch_scaled(const Product&, const Plan&, const Epilogue&, Scratch&, hipStream_t);
void launch_bf16(const Product&, const Plan&, const Epilogue&, Scratch&, hipStream_t);

// Finishes a product from its [slices, k_split, m, partial_columns] partial sums. With none, it
// serves a product that has no weights, grouped or not.
void launch_reduce(const Product&, const float* partials, int k_split, hipStream_t);

// Where a part of a product begins. The row is in the kernels' order.
struct Corner {
  int64_t slice = 0, token = 0, row = 0;
};

// Finishes a part of a dense product from its [tokens, rows] sums. Both the corner's row and `rows`
// are multiples of four.
void launch_finish(const Product&, const float* sums, const Corner&, int64_t tokens, int64_t rows,
                   hipStream_t);

// The stream must be torch's current one, on which the matmul runs.
void launch_matmul(const Product&, const Slabs&, Scratch&, Matmul&, hipStream_t);

// The same product with x normalised, in scratch memory.
Product normalize_x(const Product&, Scratch&, hipStream_t);

void launch_quantize(const Quantization&, hipStream_t);
void launch_dequantize(const Dequantization&, hipStream_t);

}  // namespace fp4::hip
