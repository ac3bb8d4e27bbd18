// The frame of the wgmma kernels; a `Math` policy supplies the consumers' loop.
//
// One producer thread fills a ring of stages by TMA, and consumer warpgroups empty it. Where tiles
// are many, blocks are persistent and go in pairs that copy each token once for both. Where they
// are too few to fill the card, teams of a block and blocks of a cluster split a tile along k, and
// add up in a fixed order.
#pragma once

#include "cuda/common/epilogue.cuh"
#include "cuda/sm90/main_loop.cuh"

namespace fp4::cuda::sm90 {

struct Schedule {
  int row_tiles;  // counted in clusters
  int token_tiles, tiles, stages;
  int k_split, sharers;  // one of them is the cluster's size, and the other is 1
  int parts;             // so many neighbouring groups of eight tokens add up to one
};

// Calls `body` for each of this block's tiles.
template <class S, class Body>
FP4_DEVICE void for_each_tile(const Schedule& s, Body body) {
  // Blocks that run together share a panel of tokens and a run of rows, so both stay in L2.
  constexpr uint32_t kPanel = 1024 / S::kTokens;
  const uint32_t k_rank = s.sharers == 1 ? rank_in_cluster() : 0, row_rank = rank_in_cluster() - k_rank;
  const uint32_t per_slice = s.row_tiles * s.token_tiles;
  for (uint32_t tile = cluster_index(); tile < s.tiles; tile += cluster_count()) {
    const uint32_t slice = tile / per_slice, in_slice = tile % per_slice;
    const uint32_t panel_start = in_slice / s.row_tiles / kPanel * kPanel;
    const uint32_t in_panel = in_slice - panel_start * s.row_tiles;
    const uint32_t width = min(kPanel, s.token_tiles - panel_start);
    body(Work{int(slice), int((in_panel / width * s.sharers + row_rank) * S::kRows),
              int((panel_start + in_panel % width) * S::kTokens), int(s.stages * k_rank / s.k_split),
              int(s.stages * (k_rank + 1) / s.k_split)});
  }
}

template <class S>
FP4_DEVICE void produce(const BoxSource& w, const BoxSource& x, const Schedule& s, RingWriter<S> ring, const Knobs& kn) {
  x.prefetch_map();
  const int own_tokens = s.sharers == 1 ? 0 : rank_in_cluster() * (S::kTokens / 2);
  bool started = false;
  for_each_tile<S>(s, [&](const Work& work) {
    if (!started) {
      if (kn.v[2] == 0) let_next_kernel_start();
      const int ahead = kn.v[0] * 1024 / (S::kRows * kCodeBoxBytes);
#pragma unroll 1
      for (int i = work.first_stage; i < min(work.end_stage, work.first_stage + ahead); ++i)
        w.prefetch(work.slice, work.first_row, i * kCodeBoxBytes);
      wait_for_previous_kernel();
      if (kn.v[2] == 1) let_next_kernel_start();
      started = true;
    }
#pragma unroll 1
    for (int i = work.first_stage; i < work.end_stage; ++i) {
      uint32_t barrier;
      const uint32_t stage = ring.claim(barrier);
      w.copy(stage + S::kCodesOffset, barrier, work.slice, work.first_row, i * kCodeBoxBytes);
#pragma unroll
      for (int box = 0; box < S::kTokenBoxes; ++box) {
        const uint32_t to = stage + box * S::kTokenBoxSize + own_tokens * kTokenBoxBytes;
        const int byte = (i * S::kTokenBoxes + box) * kTokenBoxBytes;
        if (s.sharers == 1) {
          x.copy(to, barrier, work.slice, work.first_token, byte);
        } else {
          x.copy_to_pair(to, barrier, work.slice, work.first_token + own_tokens, byte);
        }
      }
    }
  });
  let_next_kernel_start();
}

// Adds up the sums of the teams, the cluster's blocks and the parts of x. Each warp finishes its
// own rows, for a share of the tokens.
template <class S>
FP4_DEVICE void reduce_and_store(const float (&sums)[S::kTokens / 8][4], uint32_t shared, const Schedule& s,
                                 const FragmentStore& store, int first_token) {
  constexpr int kFragments = S::kTokens / 8;
  const uint32_t own = shared + threadIdx.x % S::kTeamThreads * 16;
  const auto slot = [&](int fragment, int team) { return own + (fragment * S::kTeams + team) * S::kTeamThreads * 16; };
  const auto sync_block = [] { asm volatile("bar.sync 1, %0;" ::"n"(S::kConsumers) : "memory"); };
  sync_block();  // other warpgroups may still be reading the ring
#pragma unroll
  for (int i = 0; i < kFragments; ++i) store_shared(slot(i, S::team()), sums[i]);
  s.k_split == 1 ? sync_block() : sync_cluster();

  const int workers = s.k_split * S::kTeams;
  const int worker = (rank_in_cluster() * S::kTeams + S::team() + threadIdx.x / kWarpSize % 4) % workers;
#pragma unroll 1
  for (int i = worker; i * s.parts < kFragments; i += workers) {
    float total[1][4] = {};
#pragma unroll 1
    for (int part = 0; part < s.parts; ++part) {
      // Enough ranks at a time for four loads to be in flight.
      constexpr int kRanks = ceil_div(4, S::kTeams) * (S::kTeams == 4 ? 2 : 1);
#pragma unroll 1
      for (int first = 0; first < s.k_split; first += kRanks) {
        float4 terms[kRanks * S::kTeams];
#pragma unroll
        for (int j = 0; j < kRanks * S::kTeams; ++j) {
          const int rank = first + j / S::kTeams;
          terms[j] = rank < s.k_split ? load_from_block(slot(i * s.parts + part, j % S::kTeams), rank) : float4{};
        }
#pragma unroll
        for (const float4& v : terms) total[0][0] += v.x, total[0][1] += v.y, total[0][2] += v.z, total[0][3] += v.w;
      }
    }
    store(first_token + 8 * i, total);
  }
}

template <class Math, class S = typename Math::S>
__global__ void __launch_bounds__(S::kThreads, 1)
    pipeline_kernel(const __grid_constant__ BoxSource w, const __grid_constant__ BoxSource x,
                    const __grid_constant__ Product p, const __grid_constant__ Schedule s,
                    const __grid_constant__ typename Math::Arguments arguments, const __grid_constant__ Knobs kn) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  const uint32_t shared = __cvta_generic_to_shared(shared_bytes);
  if (threadIdx.x == S::kConsumers) w.prefetch_map();
  RingWriter<S>(shared).init_barriers(s.sharers);
  s.sharers == 1 ? __syncthreads() : sync_cluster();

  if (warp_uniform(threadIdx.x / kGroupThreads) == S::kGroups) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(S::kProducerRegisters));
    if (threadIdx.x == S::kConsumers) produce<S>(w, x, s, RingWriter<S>(shared), kn);
    return;
  }
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(S::kConsumerRegisters));
  RingReader<S> ring(shared, s.sharers);
  for_each_tile<S>(s, [&](const Work& work) {
    typename Math::Scales scales(p, work);
    wait_for_previous_kernel();
    scales.request(work.first_stage + S::team());
    const auto make_store = [&] { return FragmentStore(p, work.slice, work.first_row + S::own_row(), Math::kCorrection); };
    const FragmentStore store = make_store();
    float sums[S::kTokens / 8][4] = {};
    Math::accumulate(p, arguments, work, ring, scales, sums);
    if (S::kTeams * s.k_split * s.parts == 1) {
      store(work.first_token + threadIdx.x % 4 * 2, sums);
    } else {
      reduce_and_store<S>(sums, shared, s, store, work.first_token / s.parts + threadIdx.x % 4 * 2);
    }
  });
  if (s.k_split * s.sharers > 1) meet_cluster();  // shared memory must outlive its visitors
}

// Tokens as the tensor cores read them.
struct TokenRows {
  Operand operand;
  int64_t rows, bytes;
  int parts = 1;
};

template <class Math, class S = typename Math::S>
void launch_pipeline(const Product& p, const TokenRows& x, const Plan& plan,
                     const typename Math::Arguments& arguments, const Queue& queue) {
  const int sharers = plan.share_x ? 2 : 1;
  const int row_tiles = int(ceil_div(p.n, sharers * S::kRows)), token_tiles = int(ceil_div(x.rows, S::kTokens));
  const Schedule schedule = {row_tiles, token_tiles, int(p.slices) * row_tiles * token_tiles,
                             int(ceil_div(p.k, kWgmmaStageK)), plan.k_split, sharers, x.parts};
  launch<pipeline_kernel<Math>>(
      queue, {dim3(plan.blocks), S::kThreads, S::kSharedBytes, plan.k_split * sharers},
      make_box_source(p.w, {p.slices, p.n, p.k / 2}, S::kRows, kCodeBoxBytes),
      make_box_source(x.operand, {p.slices, x.rows, x.bytes}, S::kTokens / sharers, kTokenBoxBytes), p,
      schedule, arguments, knobs());
}

}  // namespace fp4::cuda::sm90
