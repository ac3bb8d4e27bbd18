// Thin wrappers of the AMD instructions that the kernels use. Those that gfx942 lacks are behind
// __gfx950__.
#pragma once

#include <hip/hip_runtime.h>

#include "hip/plan.h"

#define FP4_DEVICE __device__ __forceinline__

namespace fp4::hip {

using Words2 = uint32_t __attribute__((vector_size(8)));
using Words = uint32_t __attribute__((vector_size(16)));
using Floats2 = float __attribute__((vector_size(8)));
using Floats = float __attribute__((vector_size(16)));

extern __shared__ Words lds[];

FP4_DEVICE int lane() { return threadIdx.x % kWaveSize; }

// In a scalar register, so that a branch on it masks no lane.
FP4_DEVICE int wave() { return __builtin_amdgcn_readfirstlane(threadIdx.x / kWaveSize); }

// All lanes must take part in these four. `source` is the same in each, and so is the result.
FP4_DEVICE uint32_t from_lane(uint32_t value, int source) {
  return __builtin_amdgcn_readlane(value, source);
}

// A mask, with lane 0 as its lowest bit.
FP4_DEVICE uint64_t lanes_where(bool condition) { return __builtin_amdgcn_ballot_w64(condition); }

FP4_DEVICE uint32_t from_lower_lane(uint32_t value, int distance, uint32_t if_none) {
  const uint32_t lower = __builtin_amdgcn_ds_bpermute(((lane() - distance) & 63) * 4, value);
  return lane() >= distance ? lower : if_none;
}

// Combines a lane's value with those of all lanes below. Zero must leave a value as it is.
template <class Combine>
FP4_DEVICE uint32_t scan_lanes(uint32_t value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kWaveSize; distance *= 2)
    value = combine(value, from_lower_lane(value, distance, 0));
  return value;
}

// Global memory takes wide accesses at any alignment.
template <class T>
FP4_DEVICE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
FP4_DEVICE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof(T));
}

// Byte i of the result is the byte of high:low that byte i of `selector` numbers.
FP4_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  return __builtin_amdgcn_perm(high, low, selector);
}

// Stops the scheduler from sinking the loads above this point towards their uses.
FP4_DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

// Call it after a sum's last MFMA. Clang 22 would otherwise sink a scaled MFMA into a later
// per-lane branch, where the masked lanes feed it stale operands.
FP4_DEVICE void pin(Floats& sums) { asm volatile("" : "+v"(sums)); }

#if defined(__gfx950__)
#define FP4_LANE_COPY_BYTES 16  // the builtin takes only a literal
#else
#define FP4_LANE_COPY_BYTES 4
#endif
constexpr int kWaveCopyBytes = kWaveSize * FP4_LANE_COPY_BYTES;

// Starts to copy kWaveCopyBytes straight into LDS, bypassing the registers. All lanes pass the same
// addresses.
FP4_DEVICE void start_copy(const void* from, void* to) {
  using Global = __attribute__((address_space(1))) void*;
  using Local = __attribute__((address_space(3))) void*;
  const char* mine = static_cast<const char*>(from) + lane() * FP4_LANE_COPY_BYTES;
  __builtin_amdgcn_global_load_lds(Global(mine), Local(to), FP4_LANE_COPY_BYTES, 0, 0);
}

// vmcnt(0), with the other counters at their maxima.
FP4_DEVICE void wait_for_copies() { __builtin_amdgcn_s_waitcnt(0x0F70); }

// In both MFMAs lane l brings row l % 16 of each operand, at a place along k that l / 16 decides.
// Its sums are those of w's rows 4 * (l / 16) + 0..3 with x's row l % 16.

// A lane brings eight bfloat16 values.
FP4_DEVICE Floats mfma_bf16(Words w, Words x, Floats sums) {
#if defined(__gfx950__)
  using Eight = __bf16 __attribute__((vector_size(16)));
  return __builtin_amdgcn_mfma_f32_16x16x32_bf16(Eight(w), Eight(x), sums, 0, 0, 0);
#else
  using Four = short __attribute__((vector_size(8)));
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    const Words2 w_half = {w[i], w[i + 1]}, x_half = {x[i], x[i + 1]};
    sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(Four(w_half), Four(x_half), sums, 0, 0, 0);
  }
  return sums;
#endif
}

#if defined(__gfx950__)
// A lane brings 32 codes and their E8M0 scale. That must be in a vector register: the hardware
// reads a constant or scalar one as a float's exponent.
FP4_DEVICE Floats mfma_scaled(Words w, uint32_t w_scale, Words x, uint32_t x_scale, Floats sums) {
  using Eight = int __attribute__((vector_size(32)));
  constexpr int kE2m1 = 4;
  const Eight w_codes = {int(w[0]), int(w[1]), int(w[2]), int(w[3])};
  const Eight x_codes = {int(x[0]), int(x[1]), int(x[2]), int(x[3])};
  return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(w_codes, x_codes, sums, kE2m1, kE2m1, 0,
                                                          w_scale, 0, x_scale);
}

// The conversions work on one byte of a word of codes, and scale by an E8M0 byte.
FP4_DEVICE float as_exponent(uint32_t scale) { return bit_cast<float>(scale << 23); }

// Clang 20 and 21 encode a read of byte 1 as one of byte 2, and the reverse (LLVM pull request
// 151286). So those two first move to the ends of the word, by one instruction that they share.
template <int kByte>
FP4_DEVICE uint32_t with_byte_at_end(uint32_t codes) {
  return kByte == 0 || kByte == 3 ? codes : permute_bytes(codes, codes, 0x02000001);
}
template <int kByte>
constexpr int kEnd = kByte < 2 ? 0 : 3;

template <int kByte>
FP4_DEVICE Floats2 codes_to_floats(uint32_t codes) {
  const uint32_t word = with_byte_at_end<kByte>(codes);
  return Floats2(__builtin_amdgcn_cvt_scalef32_pk_f32_fp4(word, 1.0f, kEnd<kByte>));
}

template <int kByte>
FP4_DEVICE uint32_t codes_to_bfloat16s(uint32_t codes, uint32_t scale) {
  const uint32_t word = with_byte_at_end<kByte>(codes);
  return bit_cast<uint32_t>(
      __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(word, as_exponent(scale), kEnd<kByte>));
}

// These two divide by the scale, round ties to even and saturate.
template <int kByte>
FP4_DEVICE uint32_t insert_codes(uint32_t codes, const float* word, uint32_t scale) {
  return __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(codes, word[2 * kByte], word[2 * kByte + 1],
                                                  as_exponent(scale), kByte);
}

template <int kByte>
FP4_DEVICE uint32_t insert_codes(uint32_t codes, Words bfloat16s, uint32_t scale) {
  using Two = __bf16 __attribute__((vector_size(4)));
  return __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(codes, Two(bfloat16s[kByte]), as_exponent(scale),
                                                   kByte);
}
#endif

}  // namespace fp4::hip
