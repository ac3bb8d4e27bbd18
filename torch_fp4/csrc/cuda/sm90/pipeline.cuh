// The frame of the wgmma kernels; a `Math` policy supplies the consumers' loop.
//
// Producer threads fill a ring of stages by TMA, and consumer warpgroups empty it. Where tiles
// are many, blocks are persistent and go in pairs that copy each token once for both. Where they
// are too few to fill the card, teams of a block and blocks of a cluster split a tile along k.
#pragma once

#include "cuda/sm90/main_loop.cuh"
#include "cuda/sm90/reduce.cuh"

namespace fp4::cuda::sm90 {

template <class MathArguments>
struct Parameters {
  BoxSource w, x;
  Schedule schedule;
  ScaleSteps scale_steps;
  int parts;  // so many neighbouring groups of eight tokens add up to one
  MathArguments math;
  Product p;
};

// Enough to keep memory busy until the first copies start. More would only delay them.
constexpr int kEarlyPrefetchBytes = 16 * 1024;

// Copies one team's stages.
template <class S>
FP4_DEVICE void produce(const BoxSource& w, const BoxSource& x, const Schedule& s, uint32_t shared,
                        int team) {
  RingWriter<S> ring(shared, team);
  const int own_tokens = s.sharers == 1 ? 0 : rank_in_cluster() * (S::kTokens / 2);
  bool started = false;
  s.for_each_tile<S>([&](const Work& work) {
    if (!started) {
      constexpr int kAhead = kEarlyPrefetchBytes / (S::kRows * kCodeBoxBytes);
#pragma unroll 1
      for (int i = work.first_stage + team; i < min(work.end_stage, work.first_stage + kAhead);
           i += S::kTeams)
        w.prefetch(work.slice, work.first_row, i * kCodeBoxBytes);
      wait_for_previous_kernel();
      started = true;
    }
#pragma unroll 1
    for (int i = work.first_stage + team; i < work.end_stage; i += S::kTeams) {
      uint32_t barrier;
      const uint32_t stage = ring.claim(barrier);
      w.copy(stage + S::kCodesOffset, barrier, work.slice, work.first_row, i * kCodeBoxBytes);
#pragma unroll
      for (int box = 0; box < S::kTokenBoxes; ++box) {
        const uint32_t to = stage + box * S::kTokenBoxSize + own_tokens * kTokenBoxBytes;
        const int byte = (i * S::kTokenBoxes + box) * kTokenBoxBytes;
        if (S::kTeams > 1 || s.sharers == 1) {
          x.copy(to, barrier, work.slice, work.first_token, byte);
        } else {
          x.copy_to_pair(to, barrier, work.slice, work.first_token + own_tokens, byte);
        }
      }
    }
  });
  let_next_kernel_start();
}

// Adds up the parts of x. The results come first; returns how many there are.
template <int kCount>
FP4_DEVICE int fold_parts(float (&sums)[kCount][4], int parts) {
  int count = kCount;
#pragma unroll 1
  for (; parts > 1; parts /= 2, count /= 2) {
#pragma unroll
    for (int i = 0; i < kCount / 2 * 4; ++i)
      sums[i / 4][i % 4] = sums[i / 4 * 2][i % 4] + sums[i / 4 * 2 + 1][i % 4];
  }
  return count;
}

template <class Math, class S = typename Math::S>
FP4_DEVICE void consume(const Parameters<typename Math::Arguments>& in, uint32_t shared) {
  const Schedule& s = in.schedule;
  RingReader<S> ring(shared, s.sharers);
  s.for_each_tile<S>([&](const Work& work) {
    typename Math::Scales scales(in.p, in.scale_steps, work);
    wait_for_previous_kernel();
    scales.request(work.first_stage + S::team());
    const FragmentStore store(in.p, work.slice, work.first_row + S::own_row(), Math::kCorrection);
    float sums[S::kTokens / 8][4] = {};
    Math::accumulate(in.p, in.math, work, ring, scales, sums);

    const int count = fold_parts(sums, S::kTakesParts ? in.parts : 1);
    const int first_token =
        uint32_t(work.first_token) / S::kTokens * 8 * count + threadIdx.x % 4 * 2;
    reduce_and_store<S>(sums, count, shared, s.k_split, store, first_token);
  });
  if (s.sharers > 1) meet_cluster();  // the other block may still release stages here
}

template <class Math, class S = typename Math::S>
__global__ void __launch_bounds__(S::kThreads, 1)
    pipeline_kernel(const __grid_constant__ Parameters<typename Math::Arguments> in) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  const uint32_t shared = __cvta_generic_to_shared(shared_bytes);
  const int warp = warp_uniform(threadIdx.x / kWarpSize),
            producer = warp - S::kConsumers / kWarpSize;
  if (producer == 3) in.w.prefetch_map(), in.x.prefetch_map();
  init_barriers<S>(shared, warp, in.schedule.sharers);
  __syncthreads();
  if (in.schedule.sharers > 1) meet_cluster();

  if (producer >= 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(S::kProducerRegisters));
    if (producer < S::kTeams && is_elected()) produce<S>(in.w, in.x, in.schedule, shared, producer);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(S::kConsumerRegisters));
    consume<Math>(in, shared);
  }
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
  const Schedule schedule(p, x.rows, plan);
  const Parameters<typename Math::Arguments> parameters = {
      make_box_source(p.w, {p.slices, p.n, p.k / 2}, S::kRows, kCodeBoxBytes),
      make_box_source(x.operand, {p.slices, x.rows, x.bytes}, S::kTokens / schedule.sharers,
                      kTokenBoxBytes),
      schedule,
      ScaleSteps(p),
      x.parts,
      arguments,
      p};
  launch<pipeline_kernel<Math>>(
      queue, {dim3(plan.blocks), S::kThreads, S::kSharedBytes, plan.k_split * schedule.sharers},
      parameters);
}

}  // namespace fp4::cuda::sm90
