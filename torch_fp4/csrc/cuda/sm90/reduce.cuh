// Adds up the sums of a block's teams and of a cluster's blocks, in a fixed order.
//
// The warps that hold the same 16 rows deal their fragments round the blocks. Each sends them to
// their owner, into the ring that is now idle, and the owner's teams share the adding and storing.
// The copies report to an mbarrier: a fence across the cluster would cost a microsecond.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/sm90/ring.cuh"
#include "cuda/sm90/schedule.cuh"

namespace fp4::cuda::sm90 {

// Only the first `count` fragments matter.
template <class S>
FP4_DEVICE void reduce_and_store(const float (&sums)[S::kTokens / 8][4], int count, uint32_t shared,
                                 const Divisor& k_split, const FragmentStore& store, int first_token) {
  constexpr int kSlotBytes = S::kTeamThreads * sizeof(float4);
  const int blocks = k_split.value, rank = rank_in_cluster(), sources = blocks * S::kTeams;
  const int warp = warp_uniform(threadIdx.x % S::kTeamThreads / kWarpSize);
  const uint32_t inbox = shared + threadIdx.x % S::kTeamThreads * sizeof(float4);
  const uint32_t own_slot = inbox + (rank * S::kTeams + S::team()) * kSlotBytes;
  // Fragment i goes to block i + warp, round and round, so that all blocks get a share.
  const int first_owned = k_split.remainder(rank + warp * (blocks - 1));
  const int owned = k_split.quotient(count - first_owned + blocks - 1);

  if (blocks == 1) {
    sync_consumers<S>();
#pragma unroll
    for (int i = 0; i < S::kTokens / 8; ++i) store_shared(own_slot + i * S::kTeams * kSlotBytes, sums[i]);
    sync_consumers<S>();
  } else {
    const uint32_t barrier = shared + S::kInboxBarriers + 8 * warp;
    if (S::team() == 0 && threadIdx.x % kWarpSize == 0)
      arrive_expecting(barrier, owned * sources * kWarpSize * sizeof(float4));
    meet_cluster();
#pragma unroll
    for (int i = 0; i < S::kTokens / 8; ++i) {
      if (i < count)
        send_to_block(k_split.remainder(i + warp), own_slot + k_split.quotient(i) * sources * kSlotBytes, barrier, sums[i]);
    }
    wait_for_phase(barrier, 0);
  }

#pragma unroll 1
  for (int i = S::team(); i < owned; i += S::kTeams) {
    float total[1][4] = {};
#pragma unroll 2
    for (int block = 0; block < blocks; ++block) {
#pragma unroll
      for (int team = 0; team < S::kTeams; ++team) {
        const uint4 v = load_shared(inbox + (i * sources + block * S::kTeams + team) * kSlotBytes);
#pragma unroll
        for (int j = 0; j < 4; ++j) total[0][j] += __uint_as_float((&v.x)[j]);
      }
    }
    store(first_token + 8 * (first_owned + i * blocks), total);
  }
}

}  // namespace fp4::cuda::sm90
