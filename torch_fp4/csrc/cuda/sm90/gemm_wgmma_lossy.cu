// The GEMM of precision="fp8", on Hopper's FP8 tensor cores.
//
// Shapes: dense or grouped, with k a multiple of 32. It is meant for many tokens.
// Layout: a first pass rounds x to E4M3 (fp8_pass.cu). Weights are unpacked to FP8 in registers
//   (fp8_tables.cuh). The sums stay in the tensor cores' short accumulators for 4096 of k at a
//   time, which leaves the registers for a tile twice as wide as gemm_wgmma_fp8.cu's.
// Work split: see pipeline.cuh.
// Limit: the FP8 tensor cores, and the power that they draw.
#include "cuda/kernels.cuh"
#include "cuda/sm90/fp8_math.cuh"
#include "cuda/sm90/fp8_pass.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace fp4::cuda {

void launch_wgmma_lossy(const Product& p, const Plan& plan, Scratch& scratch, const Queue& queue) {
  using namespace sm90;
  if (has_fp4_x(p)) return launch_wgmma_lossy(widen_x(p, scratch, queue), plan, scratch, queue);
  const Fp8Operands ready = launch_fp8_pass(p, scratch, queue);
  const TokenRows x = {ready.p.x, p.m, ready.p.x.row_stride};
  with_shape<Kernel::wgmma_lossy, kWgmmaLossyTiles, kWgmmaLossyGroupedTiles>(
      p, plan, [&]<class S>(S) {
        with_format(p.format, [&](auto format) {
          launch_pipeline<LossyMath<format(), S>>(ready.p, x, plan, {ScaleSteps(p), ready.tops},
                                                  queue);
        });
      });
}

}  // namespace fp4::cuda
