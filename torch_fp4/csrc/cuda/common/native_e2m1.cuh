// Blackwell's hardware conversions between E2M1 and floats. They compile, but have not yet run on
// such a GPU.
//
// With -DFP4_NATIVE_E2M1=1 any GPU takes these paths, and the toolkit emulates the instructions.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "cuda/common/decode.cuh"

#ifndef FP4_NATIVE_E2M1
#if __CUDA_ARCH_FAMILY_SPECIFIC__ >= 1000
#define FP4_NATIVE_E2M1 1
#else
#define FP4_NATIVE_E2M1 0
#endif
#endif

#if FP4_NATIVE_E2M1
#include <cuda_fp4.h>
#endif

namespace fp4::cuda {

// From decode_word's order and bfloat16.
FP4_DEVICE void to_float16_in_memory_order(Pair (&pairs)[kPiece / 2]);

// `multiply_piece` for NVFP4, in about half the instructions.
FP4_DEVICE void multiply_piece_in_float16(const PackedPiece (&rows)[2], const Pair (&x)[kPiece / 2],
                                          float (&sums)[4]);

#if FP4_NATIVE_E2M1

// The byte of two codes.
FP4_DEVICE uint32_t encode_natively(float first, float second) {
  return __nv_cvt_float2_to_fp4x2({first, second}, __NV_E2M1, cudaRoundNearest);
}

FP4_DEVICE void to_float16_in_memory_order(Pair (&pairs)[kPiece / 2]) {
#pragma unroll
  for (int first = 0; first < kPiece / 2; first += 4) {
    float values[8];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[i] = __low2float(as_bfloat162(pairs[first + i]));
      values[i + 4] = __high2float(as_bfloat162(pairs[first + i]));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[first + i] = bit_cast<Pair>(__floats2half2_rn(values[2 * i], values[2 * i + 1]));
  }
}

FP4_DEVICE void multiply_piece_in_float16(const PackedPiece (&rows)[2], const Pair (&x)[kPiece / 2],
                                          float (&sums)[4]) {
  const auto decode = [&](int row, int byte) {
    const __half2 scales = __nv_cvt_fp8x2_to_halfraw2(rows[row].scales, __NV_E4M3);
    const __half2 codes =
        __nv_cvt_fp4x2_to_halfraw2(rows[row].words[byte / 4] >> byte % 4 * 8, __NV_E2M1);
    return bit_cast<Pair>(__hmul2_rn(codes, byte < 8 ? __low2half2(scales) : __high2half2(scales)));
  };
#pragma unroll
  for (int byte = 0; byte < kPiece / 2; byte += 2) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(decode(0, byte)), "r"(decode(1, byte)), "r"(decode(0, byte + 1)),
          "r"(decode(1, byte + 1)), "r"(x[byte]), "r"(x[byte + 1]));
  }
}

#endif

}  // namespace fp4::cuda
