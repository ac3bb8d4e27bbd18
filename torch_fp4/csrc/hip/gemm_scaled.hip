// Instantiates gemm/kernel.h for MXFP4 times MXFP4 on gfx950's block-scaled MFMA. On gfx942 these
// kernels are empty.
#include "hip/gemm/kernel.h"
#include "hip/kernels.h"

namespace fp4::hip {

void launch_scaled(const Product& p, const Plan& plan, const Epilogue& epilogue, Scratch& scratch,
                   hipStream_t stream) {
  launch_gemm<ScaledUnit>(p, plan, epilogue, scratch, stream);
}

}  // namespace fp4::hip
