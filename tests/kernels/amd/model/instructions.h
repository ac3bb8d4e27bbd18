// Clang's AMDGPU builtins, as far as the kernels use them. They share no code with the kernels.
// Sums are exact until they are rounded to float32: the hardware's inner rounding is not modelled.
#pragma once

#include <cstddef>
#include <cstdint>

using Short4 = short __attribute__((vector_size(8)));
using Int8 = int __attribute__((vector_size(32)));
using Bfloat2 = uint16_t __attribute__((vector_size(4)));
using Bfloat8 = uint16_t __attribute__((vector_size(16)));
using Float2 = float __attribute__((vector_size(8)));
using Float4 = float __attribute__((vector_size(16)));

inline uint32_t __builtin_amdgcn_perm(uint32_t high, uint32_t low, uint32_t selector) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 32; i += 8) {
    const uint32_t source = selector >> i & 0xFF;
    result |= uint32_t(source < 8 ? bytes >> 8 * source & 0xFF : 0xFF) << i;
  }
  return result;
}

inline void __builtin_amdgcn_sched_barrier(int) {}

// The kernels use it on values that all lanes of a wave share.
inline int __builtin_amdgcn_readfirstlane(int value) { return value; }

int __builtin_amdgcn_ds_bpermute(int byte_address, int value);
inline int __builtin_amdgcn_readlane(int value, int lane) {
  return __builtin_amdgcn_ds_bpermute(4 * lane, value);
}
uint64_t __builtin_amdgcn_ballot_w64(bool condition);

void __builtin_amdgcn_s_waitcnt(int counters);
void __builtin_amdgcn_global_load_lds(void* from, void* wave_target, int bytes, int offset,
                                      int cache);

Float4 __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(Short4 a, Short4 b, Float4 c, int, int, int);

#if defined(__gfx950__)
Float4 __builtin_amdgcn_mfma_f32_16x16x32_bf16(Bfloat8 a, Bfloat8 b, Float4 c, int, int, int);
Float4 __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(const Int8& a, const Int8& b, Float4 c,
                                                        int a_format, int b_format, int a_byte,
                                                        uint32_t a_scales, int b_byte,
                                                        uint32_t b_scales);

Float2 __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(uint32_t codes, float scale, int byte);
Bfloat2 __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(uint32_t codes, float scale, int byte);
uint32_t __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(uint32_t old, float first, float second,
                                                  float scale, int byte);
uint32_t __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(uint32_t old, Bfloat2 pair, float scale,
                                                   int byte);
#endif
