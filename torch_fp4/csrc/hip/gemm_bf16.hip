// Instantiates gemm/kernel.h for the bfloat16 MFMA. These kernels serve every GEMM that the scaled
// MFMA cannot: NVFP4, x that is wider than FP4, and everything on gfx942.
#include "hip/gemm/kernel.h"
#include "hip/kernels.h"

namespace fp4::hip {

void launch_bf16(const Product& p, const Plan& plan, const Epilogue& epilogue, Scratch& scratch,
                 hipStream_t stream) {
  const auto launch_format = p.format == Format::nvfp4 ? launch_gemm<Bf16Unit<Format::nvfp4>>
                                                       : launch_gemm<Bf16Unit<Format::mxfp4>>;
  launch_format(p, plan, epilogue, scratch, stream);
}

}  // namespace fp4::hip
