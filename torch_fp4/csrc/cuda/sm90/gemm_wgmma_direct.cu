// Hopper's wgmma GEMM for bfloat16 x, or float16 with NVFP4. Weights are unpacked to that type.
//
// Shapes: dense or grouped, with k a multiple of 32. It is meant for many tokens.
// Layout: TMA copies x as it is, so weights must be unpacked in memory order (memory_order.cuh).
//   That is slower than in gemm_wgmma.cu, but with many tokens a pass over x would cost more.
// Work split: see pipeline.cuh.
// Limit: the tensor cores.
#include "cuda/kernels.cuh"
#include "cuda/sm90/memory_order.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace fp4::cuda {

void launch_wgmma_direct(const Product& p, int64_t x_k, const Plan& plan, const Queue& queue) {
  using namespace sm90;
  launch_16_bit<Kernel::wgmma_direct, kWgmmaDirectTiles, kWgmmaDirectGroupedTiles,
                MemoryOrderCodes>(p, {p.x, p.m, 2 * x_k}, plan, queue);
}

}  // namespace fp4::cuda
