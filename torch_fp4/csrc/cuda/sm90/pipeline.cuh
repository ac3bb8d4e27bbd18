// The warp-specialised pipeline of the wgmma kernels. A `Math` policy supplies the main loop.
//
// Layout: producer threads fill the pipeline stages in shared memory by TMA (ring.cuh). Consumer
//   warpgroups unpack the weights into registers and issue the wgmmas.
// Work split: with many tiles, blocks are persistent and form clusters of two, which multicast each
//   token to both. With too few tiles to fill the GPU, split-K is used at two levels: among a
//   cluster's blocks, and among a block's teams. A team is a set of warpgroups that covers the
//   tile's rows. A grouped GEMM has persistent blocks and no clusters.
#pragma once

#include "cuda/sm90/main_loop.cuh"
#include "cuda/sm90/reduce.cuh"

namespace fp4::cuda::sm90 {

template <class MathArguments>
struct Parameters {
  BoxSource w, x;
  Schedule schedule;
  int stages_in_flight;
  MathArguments math;
  Product p;
};

// Stages to prefetch while the previous kernel runs. With few tokens, 16 KB keep memory busy until
// the first copies start. More would only delay them.
template <class S>
constexpr int kEarlyStages = S::kTokens >= 64 ? 1 : 16 * 1024 / (S::kRows * S::kCodeBytes);

// Copies one team's stages of a tile.
template <class S, class In>
FP4_DEVICE void copy_tile(const In& in, const Work& work, int team, bool is_first,
                          RingWriter<S>& ring) {
  const bool shares = S::kTeams == 1 && !S::kGrouped && in.schedule.sharers > 1;
  const int strips = S::kGrouped ? work.strips : 1;
  const int tokens = S::kGrouped ? strips * S::kStripTokens : in.schedule.tile_tokens;
  const int own_tokens = shares ? rank_in_cluster() * (tokens / 2) : 0;
#pragma unroll 1
  for (int i = work.first_stage + team; i < work.end_stage; i += S::kTeams) {
    // If the first stage has many tokens, the second waits until it has arrived. More requests
    // would delay the first stages of the blocks that start late.
    const bool waits =
        2 * S::kTokens > S::kRows && is_first && i == work.first_stage + team + S::kTeams;
    const int boxes = S::is_half_stage(i, in.p.k) ? 1 : S::kTokenBoxes;
    uint32_t barrier;
    const uint32_t stage =
        ring.claim(tokens, boxes, waits ? S::kTeams : in.stages_in_flight, barrier);
    if (!is_elected()) continue;
    in.w.copy(stage + S::kCodesOffset, barrier, work.slice(), work.first_row, i * S::kCodeBytes);
#pragma unroll 1
    for (int strip = 0, token = own_tokens; strip < strips; ++strip, token += S::kStripTokens) {
#pragma unroll
      for (int box = 0; box < S::kTokenBoxes; ++box) {
        if (box == boxes) break;
        const uint32_t to = stage + box * S::kTokenBoxSize + token * kTokenBoxBytes;
        const int byte = (i * S::kTokenBoxes + box) * kTokenBoxBytes;
        if (shares) {
          in.x.copy_to_pair(to, barrier, work.slice(), work.first_token + token, byte);
        } else {
          in.x.copy(to, barrier, work.slice(), work.first_token + token, byte);
        }
      }
    }
  }
}

// Runs in one producer warp. An elected lane issues the copies.
template <class S, class In>
FP4_DEVICE void produce(const In& in, SharedMemory<S> shared, int team) {
  RingWriter<S> ring(shared, team);
  bool is_first = !S::kGrouped;  // a grouped schedule has waited already
  in.schedule.template for_each_tile<S>(in.p, [&](const Work& work) {
    if (is_first) {
#pragma unroll 1
      for (int i = work.first_stage + team;
           i < min(work.end_stage, work.first_stage + kEarlyStages<S>); i += S::kTeams)
        if (is_elected()) in.w.prefetch(work.slice(), work.first_row, i * S::kCodeBytes);
      wait_for_previous_kernel();
    }
    copy_tile<S>(in, work, team, is_first, ring);
    is_first = false;
  });
  let_next_kernel_start();
}

// Adds up the accumulators of x's bfloat16 parts. The totals end up in the first fragments, and it
// returns their number.
template <int kCount>
FP4_DEVICE int fold_parts(float (&sums)[kCount][4], int parts_log2) {
  int count = kCount;
#pragma unroll 1
  for (; parts_log2 > 0; --parts_log2, count /= 2) {
#pragma unroll
    for (int i = 0; i < kCount / 2 * 4; ++i)
      sums[i / 4][i % 4] = sums[i / 4 * 2][i % 4] + sums[i / 4 * 2 + 1][i % 4];
  }
  return count;
}

// Each number of strips has its own main loop and epilogue. If they shared their accumulators,
// ptxas would serialise the wgmmas.
template <class Math, int kStrips = 1, class S = typename Math::S>
FP4_DEVICE void multiply_tile(const Parameters<typename Math::Arguments>& in, const Work& work,
                              RingReader<S>& ring, SharedMemory<S> shared) {
  if constexpr (kStrips < S::kStrips) {
    if (work.strips > kStrips) return multiply_tile<Math, 2 * kStrips>(in, work, ring, shared);
  }
  Math math(in.p, in.math, work);
  const int row = work.first_row + S::own_row();
  float sums[kStrips * S::kStripTokens / 8][4] = {};
  // The rows' scales and biases load during the main loop, where it has registers for them.
  if (S::kFillsRegisters) math.accumulate(work, ring, sums);
  const FragmentStore<S::kScalesTokens> store(
      in.p, work.group, row < work.first_own_row ? int(in.p.n) : row, Math::kCorrection);
  if (!S::kFillsRegisters) math.accumulate(work, ring, sums);

  const int parts_log2 = S::kTakesParts ? in.schedule.parts_log2 : 0;
  const int count = fold_parts(sums, parts_log2);
  const uint32_t first_token = (uint32_t(work.first_token) >> parts_log2) + threadIdx.x % 4 * 2;
  if constexpr (S::kGrouped) {
    store(first_token, sums, count);
  } else {
    reduce_and_store<S>(sums, count, shared, in.schedule.k_split, store, first_token);
  }
}

template <class Math, class S = typename Math::S>
FP4_DEVICE void consume(const Parameters<typename Math::Arguments>& in, SharedMemory<S> shared) {
  const int sharers = S::kGrouped ? 1 : in.schedule.sharers;
  RingReader<S> ring(shared, sharers);
  in.schedule.template for_each_tile<S>(
      in.p, [&](const Work& work) { multiply_tile<Math>(in, work, ring, shared); });
  if (sharers > 1) meet_cluster();  // the other block may still release stages here
}

template <class Math, class S = typename Math::S>
__global__ void __launch_bounds__(S::kThreads, 1)
    pipeline_kernel(const __grid_constant__ Parameters<typename Math::Arguments> in) {
  const SharedMemory<S> shared;
  const int warp = warp_uniform(threadIdx.x / kWarpSize),
            producer = warp - S::kConsumers / kWarpSize;
  if (producer == 3) in.w.prefetch_map(), in.x.prefetch_map();
  init_barriers<S>(shared, warp, in.schedule.sharers);
  __syncthreads();
  if (in.schedule.sharers > 1) meet_cluster();

  if (producer >= 0) {
    give_up_registers<S::kProducerRegisters>();
    if (producer < S::kTeams) produce<S>(in, shared, producer);
  } else {
    take_registers<S::kConsumerRegisters>();
    consume<Math>(in, shared);
  }
}

// Tokens as the tensor cores read them.
struct TokenRows {
  Operand operand;
  int64_t rows, bytes;
  int parts = 1;
};

// Returns a multiple of the number of teams. A short GEMM starts sooner if its first stages do not
// compete with later ones for memory bandwidth.
template <class S>
int stages_in_flight(const Product& p, const Plan& plan) {
  if (S::kTeams == 1) return ceil_div(kBytesInFlight, S::kRows * S::kCodeBytes);
  const bool is_short = S::kTeams == 4 && p.k <= 4 * S::kTeams * kWgmmaStageK * plan.k_split;
  return is_short ? S::kTeams : 2 * S::kTeams;
}

template <class Math, class S = typename Math::S>
void launch_pipeline(const Product& p, const TokenRows& x, const Plan& plan,
                     const typename Math::Arguments& arguments, const Queue& queue) {
  const Schedule schedule(p, x.rows, x.parts, plan);
  const Parameters<typename Math::Arguments> parameters = {
      make_box_source(p.w, weight_extent(p), S::kRows, S::kCodeBytes),
      make_box_source(x.operand, {slices_of_x(p), x.rows, x.bytes},
                      S::kGrouped ? S::kStripTokens : schedule.tile_tokens / schedule.sharers,
                      kTokenBoxBytes),
      schedule,
      stages_in_flight<S>(p, plan),
      arguments,
      p};
  const Grid grid = {dim3(plan.blocks), S::kThreads, sizeof(typename S::Shared),
                     plan.k_split * schedule.sharers};
  launch<pipeline_kernel<Math>>(queue, grid, parameters);
}

// Calls `body` with a value of the plan's `Shape`.
template <Kernel kKernel, const auto& kTiles, const auto& kGroupedTiles, class Body>
void with_shape(const Product& p, const Plan& plan, Body body) {
  const auto of_tile = [&](auto grouped) {
    return [&](auto rows, auto tokens) {
      body(Shape<kKernel, rows(), tokens(), decltype(grouped)::value>());
    };
  };
  if (p.grouped) return with_tile<kGroupedTiles>(plan.tile, of_tile(std::true_type()));
  with_tile<kTiles>(plan.tile, of_tile(std::false_type()));
}

// Both kernels that unpack FP4 to 16 bits.
template <Kernel kKernel, const auto& kTiles, const auto& kGroupedTiles, class Codes>
void launch_16_bit(const Product& p, const TokenRows& x, const Plan& plan, const Queue& queue) {
  with_shape<kKernel, kTiles, kGroupedTiles>(p, plan, [&]<class S>(S) {
    with_operand_types(p, [&](auto format, auto type) {
      launch_pipeline<UnpackingMath<format(), type(), S, Codes>>(p, x, plan, ScaleSteps(p), queue);
    });
  });
}

}  // namespace fp4::cuda::sm90
