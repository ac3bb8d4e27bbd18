// Thin wrappers of the PTX instructions that the kernels of all architectures use.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "core/formats.h"

#define FP4_DEVICE __device__ __forceinline__

namespace fp4::cuda {

constexpr int kWarpSize = 32;
constexpr uint32_t kAllLanes = 0xFFFFFFFF;

FP4_DEVICE int lane() { return threadIdx.x % kWarpSize; }

// For blocks that are one warp wide.
FP4_DEVICE int thread_in_block() {
  return (threadIdx.z * blockDim.y + threadIdx.y) * kWarpSize + threadIdx.x;
}
FP4_DEVICE int threads_in_block() { return blockDim.z * blockDim.y * kWarpSize; }

// Programmatic dependent launch: from sm_90 on, a kernel may start while the previous one is still
// writing its inputs. Until this returns, it may only prefetch, or load a hint of what to prefetch.
FP4_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Whether there is such a wait. If not, a prefetch just before a load only delays it.
#if __CUDA_ARCH__ >= 900
constexpr bool kStartsEarly = true;
#else
constexpr bool kStartsEarly = false;
#endif

// The next kernel starts once one thread of every block has called this, or has exited.
FP4_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

FP4_DEVICE void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

FP4_DEVICE void prefetch_to_l2_if(bool condition, const void* address) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p prefetch.global.L2 [%0]; }" ::"l"(address),
               "r"(int(condition)));
}

// For bytes that are read once, and would only push the activations and scales out of L1.
FP4_DEVICE uint4 load_once(const void* address) {
  uint4 value;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address));
  return value;
}

// The same, but predicated and straight into `words`. A move between registers would stall until
// the load arrives.
FP4_DEVICE void load_once_if(bool condition, const void* address, uint32_t (&words)[4]) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0;\n"
      "@p ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4]; }"
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
      : "l"(address), "r"(int(condition)));
}

// Brings the 256 bytes around them to L2, for other blocks.
FP4_DEVICE uint2 load_and_fetch_around(const void* address) {
  uint2 value;
  asm volatile("ld.global.L2::256B.v2.u32 {%0, %1}, [%2];"
               : "=r"(value.x), "=r"(value.y)
               : "l"(address));
  return value;
}

FP4_DEVICE int load_from_l2(const int* address) {
  int value;
  asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

FP4_DEVICE void load_from_l2_if(bool condition, const int* address, int& value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.relaxed.gpu.global.s32 %0, [%1]; }"
               : "+r"(value)
               : "l"(address), "r"(int(condition))
               : "memory");
}

FP4_DEVICE void load_from_l2_if(bool condition, const int64_t* address, int64_t& value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.relaxed.gpu.global.s64 %0, [%1]; }"
               : "+l"(value)
               : "l"(address), "r"(int(condition))
               : "memory");
}

template <class T>
FP4_DEVICE T load(const void* address) {
  __builtin_assume(__isGlobal(address));
  return *static_cast<const T*>(address);
}

// One instruction. Written in C++ it would be four.
FP4_DEVICE const uint8_t* row_address(const uint8_t* first, uint32_t row, uint32_t stride) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(first) : "r"(row), "r"(stride));
  return first;
}

// A predicated load. It keeps its order among the other loads that are written in PTX.
FP4_DEVICE uint4 load_or_zeros(bool condition, const void* address) {
  uint4 v = {};
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
               : "l"(address), "r"(int(condition)));
  return v;
}

// Loads up to four bytes, with no branch.
template <int kBytes>
FP4_DEVICE void load_if(bool condition, const void* address, uint32_t& value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u%3 %0, [%1]; }"
               : "+r"(value)
               : "l"(address), "r"(int(condition)), "n"(8 * kBytes));
}

// Stores the low two or four bytes, with no branch.
template <int kBytes>
FP4_DEVICE void store_if(bool condition, void* address, uint32_t value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.global.b%3 [%0], %1; }" ::"l"(address),
               "r"(value), "r"(int(condition)), "n"(8 * kBytes));
}

// Addresses of type uint32_t are in shared memory.
FP4_DEVICE uint4 load_shared(uint32_t address) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address));
  return v;
}

FP4_DEVICE float2 load_shared_floats(uint32_t address) {
  float2 v;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(v.x), "=f"(v.y) : "r"(address));
  return v;
}

FP4_DEVICE void store_shared(uint32_t address, uint4 v) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y),
               "r"(v.z), "r"(v.w)
               : "memory");
}

FP4_DEVICE void store_shared(uint32_t address, const float (&v)[4]) {
  store_shared(address, uint4{__float_as_uint(v[0]), __float_as_uint(v[1]), __float_as_uint(v[2]),
                              __float_as_uint(v[3])});
}

// An asynchronous copy of 16 bytes to shared memory. With `present` false it reads nothing.
FP4_DEVICE void copy_chunk_or_zeros(uint32_t to, const void* from, bool present) {
  asm volatile(
      "{ .reg .pred p; setp.eq.b32 p, %2, 0;\n"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; }" ::"r"(to),
      "l"(from), "r"(int(present))
      : "memory");
}

FP4_DEVICE void copy_word_if(bool condition, uint32_t to, const void* from) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0;\n"
      "@p cp.async.ca.shared.global.L2::128B [%0], [%1], 4; }" ::"r"(to),
      "l"(from), "r"(int(condition))
      : "memory");
}

// The first `bytes` of a word, and then zeros.
FP4_DEVICE void copy_word_in_part(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
}

FP4_DEVICE void commit_chunks() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are still on their way.
template <int kPending>
FP4_DEVICE void wait_for_chunk_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Tells the compiler that all lanes hold the same value, so that it can use the uniform registers.
FP4_DEVICE int warp_uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Combines a lane's value with those of all lanes before it.
template <class Combine>
FP4_DEVICE int scan_lanes(int value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int other = __shfl_up_sync(kAllLanes, value, distance);
    if (lane() >= distance) value = combine(value, other);
  }
  return value;
}

// Synchronises `warps` warps of a block at a named barrier, numbered from 1 to 15.
FP4_DEVICE void sync_warps(int barrier, int warps) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(warps * kWarpSize) : "memory");
}

// Makes the compiler compute a value here and keep it in a register, instead of deferring or
// repeating the computation.
FP4_DEVICE uint32_t materialize(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}
template <class T>
FP4_DEVICE T* materialize(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

// Zero, but only once `loaded` has arrived. For blocks that are one warp wide.
//
// ptxas may count all of a loop's loads on one scoreboard, so that waiting for one waits for all.
// Loads for the next step must then be issued after the wait for this step's, by depending on this.
FP4_DEVICE uint32_t zero_after(uint32_t loaded) { return loaded & (blockDim.x - kWarpSize); }

// Keeps the compiler from moving uses of the accumulators across a wait, or out of a branch.
template <int kCount>
FP4_DEVICE void pin(float (&sums)[kCount][4]) {
#pragma unroll
  for (float (&four)[4] : sums)
    asm volatile("" : "+f"(four[0]), "+f"(four[1]), "+f"(four[2]), "+f"(four[3]));
}

// Takes the bits of `mask` from `a` and the others from `b`. Written in C++, the compiler would
// merge the mask with later ones and spend two instructions.
FP4_DEVICE uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(result) : "r"(a), "r"(b), "r"(mask));
  return result;
}

// Unlike in __byte_perm, bit 3 of a selector has an effect: it fills the byte with its sign bit.
FP4_DEVICE uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selectors) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(selectors));
  return result;
}

FP4_DEVICE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Two bfloat16 values in a register, or two float16 values where a template argument says so.
using Pair = uint32_t;
constexpr Pair kPairSigns = 0x80008000;

FP4_DEVICE __nv_bfloat162 as_bfloat162(Pair pair) {
  return reinterpret_cast<const __nv_bfloat162&>(pair);
}
FP4_DEVICE Pair as_pair(__nv_bfloat162 value) { return reinterpret_cast<const Pair&>(value); }
FP4_DEVICE __half2 as_half2(Pair pair) { return reinterpret_cast<const __half2&>(pair); }
FP4_DEVICE Pair as_pair(__half2 value) { return reinterpret_cast<const Pair&>(value); }
template <Dtype kType = Dtype::bfloat16>
FP4_DEVICE Pair multiply_pairs(Pair a, Pair b) {
  if (kType == Dtype::float16) return as_pair(__hmul2_rn(as_half2(a), as_half2(b)));
  return as_pair(__hmul2_rn(as_bfloat162(a), as_bfloat162(b)));
}
template <Dtype kType = Dtype::bfloat16>
FP4_DEVICE Pair multiply_add_pairs(Pair a, Pair b, Pair c) {
  if (kType == Dtype::float16) return as_pair(__hfma2(as_half2(a), as_half2(b), as_half2(c)));
  return as_pair(__hfma2(as_bfloat162(a), as_bfloat162(b), as_bfloat162(c)));
}
// NaN if either is. The results' signs mean nothing.
FP4_DEVICE Pair larger_magnitudes(Pair a, Pair b) {
#if __CUDA_ARCH__ >= 860
  asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
#else
  return as_pair(__hmax2_nan(__habs2(as_bfloat162(a)), __habs2(as_bfloat162(b))));
#endif
}
// Each value with its own sign, and at least the magnitude of `least`, which is positive.
FP4_DEVICE Pair raise_magnitudes(Pair pair, Pair least) {
#if __CUDA_ARCH__ >= 860
  asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(least));
  return pair;
#else
  return select_bits(kPairSigns, pair,
                     as_pair(__hmax2(__habs2(as_bfloat162(pair)), as_bfloat162(least))));
#endif
}
FP4_DEVICE Pair broadcast_half(Pair pair, int half) {
  return as_pair(half ? __high2bfloat162(as_bfloat162(pair)) : __low2bfloat162(as_bfloat162(pair)));
}
template <Dtype kType = Dtype::bfloat16>
FP4_DEVICE constexpr Pair power_of_two_pair(int exponent) {
  return kType == Dtype::float16 ? uint32_t(exponent + 15) * 0x04000400
                                 : uint32_t(exponent + 127) * 0x00800080;
}

// sums[16x8] += a[16x16] * b[16x8]. Lane 4g + t holds four k of a's rows g and g + 8 and the
// same four of b's column g, and receives rows g and g + 8 of columns 2t and 2t + 1.
template <Dtype kType>
FP4_DEVICE void mma(float (&sums)[4], const Pair* upper_row, const Pair* lower_row,
                    const Pair* column) {
#define FP4_MMA(types)                                                              \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types                                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"        \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                  \
      : "r"(upper_row[0]), "r"(lower_row[0]), "r"(upper_row[1]), "r"(lower_row[1]), \
        "r"(column[0]), "r"(column[1]))
  if constexpr (kType == Dtype::float16) {
    FP4_MMA("f16.f16");
  } else {
    FP4_MMA("bf16.bf16");
  }
#undef FP4_MMA
}

}  // namespace fp4::cuda
