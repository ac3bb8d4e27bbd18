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

// These two give NVFP4 as float16, in memory order and with no correction left for the epilogue.
FP4_DEVICE Pair decode_scales_natively(uint32_t bytes) {
  return as_pair(__half2(__nv_cvt_fp8x2_to_halfraw2(bytes, __NV_E4M3)));
}

FP4_DEVICE void decode_word_natively(uint32_t word, Pair scale, Pair* pairs) {
#pragma unroll
  for (int byte = 0; byte < 4; ++byte) {
    const __half2 codes = __nv_cvt_fp4x2_to_halfraw2(word >> 8 * byte, __NV_E2M1);
    pairs[byte] = multiply_pairs<Dtype::float16>(as_pair(codes), scale);
  }
}

FP4_DEVICE void multiply_piece_in_float16(const PackedPiece (&rows)[2], const Pair (&x)[kPiece / 2],
                                          float (&sums)[4]) {
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    Pair w[2][4];
#pragma unroll
    for (int row = 0; row < 2; ++row)
      decode_word_natively(rows[row].words[word],
                           broadcast_half(decode_scales_natively(rows[row].scales), word / 2),
                           w[row]);
#pragma unroll
    for (int pair = 0; pair < 4; pair += 2)
      mma<Dtype::float16>(sums, w[0] + pair, w[1] + pair, x + 4 * word + pair);
  }
}

#endif

}  // namespace fp4::cuda
