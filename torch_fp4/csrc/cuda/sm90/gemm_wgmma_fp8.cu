// MXFP4 weights times MXFP4 or FP8 x on Hopper's FP8 tensor cores, with exact products.
//
// Shapes: dense GEMMs with k a multiple of 32. It is meant for many tokens.
// Layout: a first pass writes x as FP8 (fp8_pass.cu). Weights are unpacked to E5M2 in registers
//   (fp8_tables.cuh). A second set of accumulators keeps the sums in float32.
// Work split: see pipeline.cuh.
// Limit: the FP8 tensor cores.
#include "cuda/kernels.cuh"
#include "cuda/sm90/fp8_math.cuh"
#include "cuda/sm90/fp8_pass.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace fp4::cuda {

void launch_wgmma_fp8(const Product& p, const Plan& plan, Scratch& scratch, const Queue& queue) {
  using namespace sm90;
  const Fp8Operands ready = launch_fp8_pass(p, scratch, queue);
  const TokenRows x = {ready.p.x, p.m, ready.p.x.row_stride};
  const Fp8Arguments arguments = {ScaleSteps(p), ready.tops};
  // With these intervals the relative error is 3.5e-4 for E4M3 tokens, and at most that for MXFP4
  // ones, whose products have fewer bits to lose.
  with_tile<kWgmmaFp8Tiles>(plan.tile, [&](auto rows, auto tokens) {
    using S = Shape<Kernel::wgmma_fp8, rows(), tokens()>;
    using Mxfp4Tokens = Fp8Math<Format::mxfp4, Operands::e5m2_e5m2, 8, S>;
    using E4m3Tokens = Fp8Math<Format::mxfp4, Operands::e5m2_e4m3, 4, S>;
    if (has_fp4_x(p)) return launch_pipeline<Mxfp4Tokens>(ready.p, x, plan, arguments, queue);
    launch_pipeline<E4m3Tokens>(ready.p, x, plan, arguments, queue);
  });
}

}  // namespace fp4::cuda
