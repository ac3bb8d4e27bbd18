// The split-K reduction of the wgmma kernels: first among a block's teams of warpgroups, then among
// a cluster's blocks, each in a fixed order. Both steps reuse the pipeline's buffers, which are
// idle by then.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/sm90/ring.cuh"
#include "cuda/sm90/schedule.cuh"

namespace fp4::cuda::sm90 {

constexpr int kFragmentBytes = 4 * sizeof(float);

// A reduce-scatter: team j ends up with the j-th share of the fragments, if there is one. A team
// writes the other shares into its own first stage, so it can do that without waiting for the
// slowest team.
template <class S, int kShare>
FP4_DEVICE void add_teams(const float (&sums)[S::kFragments][4], SharedMemory<S> shared,
                          float (&share)[kShare][4]) {
  constexpr int kSlotBytes = S::kTeamThreads * kFragmentBytes, kOwners = S::kFragments / kShare;
  constexpr int kShareBytes = kShare * kSlotBytes;
  static_assert(S::kFragments % kShare == 0);
  static_assert(std::min(kOwners, S::kTeams - 1) * kShareBytes <= S::kStageBytes);
  const int team = S::team();
  const auto place = [&](int from, int owner, int i) {
    return shared.stage(0) + threadIdx.x % S::kTeamThreads * kFragmentBytes +
           from * S::kStageBytes + (owner - (owner > from)) * kShareBytes + i * kSlotBytes;
  };
  sync_team<S::kTeamThreads>(team);
#pragma unroll
  for (int i = 0; i < S::kFragments; ++i) {
    if (i / kShare == team) {
#pragma unroll
      for (int j = 0; j < 4; ++j) share[i % kShare][j] = sums[i][j];
    } else {
      store_shared(place(team, i / kShare, i % kShare), sums[i]);
    }
  }
  sync_threads<S::kConsumers>();
  if (team >= kOwners) return;
#pragma unroll
  for (int other = 1; other < S::kTeams; ++other) {
#pragma unroll
    for (int i = 0; i < kShare; ++i) add_shared(share[i], place(team ^ other, team, i));
  }
}

// A reduce-scatter among the same warp of every block. Fragments are dealt to the blocks
// round-robin, a hand of kHand at a time, and each block adds up and stores those that it receives.
// The copies signal an mbarrier, since a fence across the cluster would cost a microsecond.
template <class S, int kCount>
FP4_DEVICE void add_blocks_and_store(const float (&sums)[kCount][4], int count,
                                     SharedMemory<S> shared, const Divisor& blocks,
                                     const FragmentStore<S::kScalesTokens>& store,
                                     int first_token) {
  constexpr int kHand = kCount >= 8 ? 2 : 1;  // fragments dealt at a time
  constexpr int kSlotBytes = S::kConsumers * kFragmentBytes;
  constexpr int kInbox = S::kTeams > 1 ? S::kTeams * S::kStageBytes : 0;  // past the teams' sums
  static_assert(kInbox + (kCount / kHand + S::kMaxSplit - 1) * kHand * kSlotBytes <=
                sizeof(S::Shared::ring));
  const int rank = rank_in_cluster(), warp = warp_uniform(threadIdx.x / kWarpSize);
  const auto slot = [&](int round, int source, int i) {
    return shared.stage(0) + kInbox + threadIdx.x * kFragmentBytes +
           ((round * blocks.value + source) * kHand + i) * kSlotBytes;
  };
  // Hand h goes to block (h + warp) % blocks.
  const int hands = ceil_div(count, kHand),
            first_own = blocks.remainder(rank + warp * (blocks.value - 1));
  const int rounds = blocks.quotient(hands - first_own + blocks.value - 1);
  const uint32_t barrier = shared.inbox(warp);
  if (is_elected())
    arrive_expecting(barrier, rounds * (blocks.value - 1) * kHand * kWarpSize * kFragmentBytes);

#pragma unroll
  for (int hand = 0; hand < kCount / kHand; ++hand) {
    if (hand >= hands) break;
    const int owner = blocks.remainder(hand + warp);
#pragma unroll
    for (int i = 0; i < kHand; ++i) {
      const uint32_t to = slot(blocks.quotient(hand), rank, i);
      owner == rank ? store_shared(to, sums[hand * kHand + i])
                    : send_to_block(owner, to, barrier, sums[hand * kHand + i]);
    }
  }
  wait_for_phase(barrier, 0);

#pragma unroll 1
  for (int round = 0, hand = first_own; round < rounds; ++round, hand += blocks.value) {
    float total[kHand][4] = {};
#pragma unroll 1
    for (int source = 0; source < blocks.value; ++source) {
#pragma unroll
      for (int i = 0; i < kHand; ++i) add_shared(total[i], slot(round, source, i));
    }
    store(first_token + 8 * kHand * hand, total, min(count - kHand * hand, kHand));
  }
}

// Only the first `count` fragments matter.
template <class S>
FP4_DEVICE void reduce_and_store(float (&sums)[S::kFragments][4], int count, SharedMemory<S> shared,
                                 const Divisor& blocks,
                                 const FragmentStore<S::kScalesTokens>& store, int first_token) {
  if (blocks.value > 1) arrive_in_cluster();
  const auto finish = [&](auto& own, int count, int first_token) {
    if (blocks.value == 1) return store(first_token, own, count);
    add_blocks_and_store<S>(own, count, shared, blocks, store, first_token);
  };
  if constexpr (S::kTeams == 1) {
    if (blocks.value > 1) sync_threads<S::kConsumers>(), wait_for_cluster();
    finish(sums, count, first_token);
  } else {
    constexpr int kShare = ceil_div(S::kFragments, S::kTeams);
    float share[kShare][4] = {};
    add_teams<S>(sums, shared, share);
    if (blocks.value > 1) wait_for_cluster();
    const int first = S::team() * kShare;
    if (first >= count) return;
    finish(share, min(count - first, kShare), first_token + 8 * first);
  }
}

}  // namespace fp4::cuda::sm90
