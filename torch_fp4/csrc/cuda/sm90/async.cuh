// Wrappers of Hopper's asynchronous data movement: mbarriers, TMA, clusters and distributed shared
// memory.
#pragma once

#include <cuda.h>

#include "cuda/common/launch.cuh"
#include "cuda/common/ptx.cuh"

namespace fp4::cuda::sm90 {

// True in one lane. Unlike a test of the lane's number, it lets that lane use uniform registers.
FP4_DEVICE bool is_elected() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// A warpgroup changes how many registers each of its threads has.
template <int kCount>
FP4_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
FP4_DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// All addresses of type uint32_t are in shared memory.

using Barrier = uint64_t;  // an mbarrier

// The 128-byte swizzle repeats at this distance.
constexpr int kSwizzleAlignment = 1024;

FP4_DEVICE uint32_t dynamic_shared_memory() {
  extern __shared__ __align__(kSwizzleAlignment) uint8_t shared_bytes[];
  return __cvta_generic_to_shared(shared_bytes);
}

// Some of a block's warps wait for each other.
template <int kThreads>
FP4_DEVICE void sync_threads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// The same for each team by itself.
template <int kThreads>
FP4_DEVICE void sync_team(int team) {
  asm volatile("bar.sync %0, %1;" ::"r"(2 + team), "n"(kThreads) : "memory");
}

FP4_DEVICE void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

FP4_DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

FP4_DEVICE void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// The barrier may be in any block of the cluster.
FP4_DEVICE void arrive_if(bool condition, uint32_t barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0;\n"
      "@p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::"r"(barrier),
      "r"(int(condition))
      : "memory");
}

FP4_DEVICE void arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

FP4_DEVICE void wait_for_phase(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

template <int kBytes>
FP4_DEVICE uint32_t load_shared_bytes(uint32_t address) {
  uint32_t value;
  asm volatile("ld.shared.u%2 %0, [%1];" : "=r"(value) : "r"(address), "n"(8 * kBytes));
  return value;
}

FP4_DEVICE void add_shared(float (&sums)[4], uint32_t address) {
  const uint4 v = load_shared(address);
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += __uint_as_float((&v.x)[i]);
}

// Orders the shared-memory stores that are visible to this thread before its next asynchronous
// copies.
FP4_DEVICE void fence_before_copies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The L2 eviction policy of a copy. Bytes that are read once are evicted first, which keeps x in
// L2.
FP4_DEVICE uint64_t cache_policy(bool is_read_once) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return is_read_once ? first : normal;
}

// A bulk copy of a multiple of 16 bytes, which are counted on the barrier.
FP4_DEVICE void copy_bytes(uint32_t to, uint32_t barrier, const void* from, int bytes) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

// Writes 16 bytes: the first `bytes` from global memory, and then zeros. All 16 must be readable.
FP4_DEVICE void copy_chunk(uint32_t to, uintptr_t from, int bytes, uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to),
               "l"(from), "r"(bytes), "l"(policy)
               : "memory");
}

// copy_chunk at the very end of a tensor.
FP4_DEVICE void copy_chunk_slowly(uint32_t to, uintptr_t from, int bytes) {
#pragma unroll 1
  for (int i = 0; i < 16; i += 4) {
    uint32_t word = 0;
#pragma unroll
    for (int j = 0; j < 4; ++j)
      if (i + j < bytes)
        word |= load<uint8_t>(reinterpret_cast<const void*>(from + i + j)) << 8 * j;
    asm volatile("st.shared.u32 [%0], %1;" ::"r"(to + i), "r"(word) : "memory");
  }
}

FP4_DEVICE void arrive_after_chunks(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

FP4_DEVICE void wait_for_chunks() { asm volatile("cp.async.wait_all;" ::: "memory"); }

FP4_DEVICE uint32_t rank_in_cluster() { return __clusterRelativeBlockRank(); }
FP4_DEVICE uint32_t cluster_index() { return __clusterIdx().x; }
FP4_DEVICE uint32_t cluster_count() { return __clusterGridDimInClusters().x; }

// The same place in another block of the cluster.
FP4_DEVICE uint32_t address_in_block(uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Stores in another block of the cluster, and counts the bytes on a barrier there.
FP4_DEVICE void send_to_block(int rank, uint32_t address, uint32_t barrier, const float (&v)[4]) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(address_in_block(address, rank)),
      "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3]), "r"(address_in_block(barrier, rank))
      : "memory");
}

// The wait is for the cluster's threads that have not exited, but not for their stores.
FP4_DEVICE void arrive_in_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
FP4_DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
FP4_DEVICE void meet_cluster() { arrive_in_cluster(), wait_for_cluster(); }

// The bytes of weights in flight for each SM: enough to saturate memory bandwidth. More requests
// would be served unevenly, and starve the blocks that are late.
constexpr int kBytesInFlight = 44 * 1024;

// A tensor map over [slices][rows][bytes]. Boxes read zeros beyond its edges.
struct BoxSource {
  static constexpr uint32_t kElement = 8;  // bytes; a box is at most 256 elements wide

  CUtensorMap map;
  int last_slice;  // zero if all slices share their bytes
  int row_shift;   // 1 if a box takes its rows from the two halves of a slice in turn

  FP4_DEVICE void prefetch_map() const { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

  FP4_DEVICE void prefetch(int slice, int row, int byte) const {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, 0, %2, %3}];" ::"l"(&map),
                 "r"(byte / kElement), "r"(row >> row_shift), "r"(min(slice, last_slice)));
  }

  FP4_DEVICE void copy(uint32_t to, uint32_t barrier, int slice, int row, int byte) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, 0, %3, %4}], [%5];" ::"r"(to),
        "l"(&map), "r"(byte / kElement), "r"(row >> row_shift), "r"(min(slice, last_slice)),
        "r"(barrier)
        : "memory");
  }

  FP4_DEVICE void copy(uint32_t to, uint32_t barrier, int slice, int row, int byte,
                       uint64_t policy) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%2, 0, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(&map), "r"(byte / kElement), "r"(row >> row_shift), "r"(min(slice, last_slice)),
        "r"(barrier), "l"(policy)
        : "memory");
  }

  // Multicasts to the same address and barrier in both blocks of a cluster.
  FP4_DEVICE void copy_to_pair(uint32_t to, uint32_t barrier, int slice, int row, int byte) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, 0, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(&map), "r"(byte / kElement), "r"(row >> row_shift), "r"(min(slice, last_slice)),
        "r"(barrier), "h"(uint16_t(3))
        : "memory");
  }
};

struct Extent {
  int64_t slices, rows, bytes;
  int halves = 1;
};

inline Extent weight_extent(const Product& p) {
  return {p.slices, p.n, p.k * bits_per_element(p.w.dtype) / 8,
          p.gate.rows == GateRows::halves ? 2 : 1};
}

// If `swizzled`, a box is 64 or 128 bytes wide, and swizzled over that width.
inline BoxSource make_box_source(const Operand& operand, Extent extent, int box_rows, int box_bytes,
                                 bool swizzled = true) {
  static const auto encode = FP4_DRIVER_FUNCTION(cuTensorMapEncodeTiled);
  // A dimension of size one may have any stride in torch, but not in a tensor map.
  const int64_t slices = operand.slice_stride ? extent.slices : 1;
  const int64_t row_stride = extent.rows > 1 ? operand.row_stride : round_up(extent.bytes, 16);
  const cuuint32_t halves = extent.halves;
  const cuuint64_t rows = extent.rows / halves;
  const cuuint64_t sizes[] = {cuuint64_t(extent.bytes / BoxSource::kElement), halves, rows,
                              cuuint64_t(slices)};
  const cuuint64_t strides[] = {(halves > 1 ? rows : 1) * row_stride, cuuint64_t(row_stride),
                                cuuint64_t(slices > 1 ? operand.slice_stride : row_stride)};
  const cuuint32_t box[] = {box_bytes / BoxSource::kElement, halves, box_rows / halves, 1},
                   steps[] = {1, 1, 1, 1};
  BoxSource source;
  source.last_slice = int(slices - 1), source.row_shift = halves - 1;
  const CUresult status = encode(
      &source.map, CU_TENSOR_MAP_DATA_TYPE_UINT64, 4, const_cast<uint8_t*>(operand.data), sizes,
      strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      !swizzled          ? CU_TENSOR_MAP_SWIZZLE_NONE
      : box_bytes == 128 ? CU_TENSOR_MAP_SWIZZLE_128B
                         : CU_TENSOR_MAP_SWIZZLE_64B,
      box_bytes <= 128 ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_NONE,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("torch_fp4: CUDA refused a tensor map: error " +
                             std::to_string(status));
  return source;
}

}  // namespace fp4::cuda::sm90
