// The launcher of attention.cu, which is independent of the GEMM kernels.
#pragma once

#include "core/attention.h"
#include "cuda/common/launch.cuh"

namespace fp4::cuda {

void launch_attention(const Attention& a, Scratch& scratch, const Queue& queue);

}  // namespace fp4::cuda
