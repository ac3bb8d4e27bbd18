// The frame of both wgmma kernels; a `Math` policy supplies the main loop.
//
// One producer thread fills a ring of stages by TMA. A stage is 128 of k: a tile's weight codes as
// the checkpoint has them, and its tokens. Each consumer warpgroup decodes 64 weight rows in
// registers and multiplies them with all the tokens. Blocks are persistent; where tiles are too
// few to fill the card, a cluster splits each along k and adds up in a fixed order.
#pragma once

#include <algorithm>

#include "cuda/common/epilogue.cuh"
#include "cuda/sm90/async.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace fp4::cuda::sm90 {

constexpr int kGroupThreads = 4 * kWarpSize;
constexpr int kGroupRows = 64;
constexpr int kCodeBoxBytes = kWgmmaStageK / 2;
constexpr int kTokenBoxBytes = 128;

template <Kernel kKernel, int kTileRows, int kTileTokens>
struct Shape {
  static constexpr int kRows = kTileRows, kTokens = kTileTokens;
  static constexpr int kGroups = kRows / kGroupRows;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kBlocksPerSm = wgmma_blocks_per_sm(kKernel, {kRows, kTokens});

  static constexpr int kTokenBoxes = kKernel == Kernel::wgmma ? 2 : 1;
  static constexpr int kTokenBoxSize = kTokens * kTokenBoxBytes;
  static constexpr int kCodesOffset = kTokenBoxes * kTokenBoxSize;
  static constexpr int kStageBytes = kCodesOffset + kRows * kCodeBoxBytes;
  static constexpr int kBarrierBytes = 256;
  static constexpr int kStages =
      std::min((228 * 1024 / kBlocksPerSm - 1024 - kBarrierBytes) / kStageBytes, 8);
  static constexpr int kRingBytes = kStages * kStageBytes;
  static_assert(kStages >= 3 && kStageBytes % 1024 == 0);
  static_assert(kRows * kTokens * sizeof(float) <= kRingBytes, "partial sums reuse the ring");

  // The producer's warpgroup hands most of its registers to the consumers.
  static constexpr int kProducerRegisters = 32;
  static constexpr int kLaunchRegisters = 65536 / (kThreads * kBlocksPerSm) / 8 * 8;
  static constexpr int kConsumerRegisters =
      std::min((kLaunchRegisters * (kGroups + 1) - kProducerRegisters) / kGroups / 8 * 8, 240);
};

// A position in the ring. The producer and every consumer walk it in step.
template <class S>
class Ring {
 public:
  FP4_DEVICE explicit Ring(uint32_t base) : base_(base) {}

  FP4_DEVICE void init_barriers() const {
    if (threadIdx.x < S::kStages) {
      init_barrier(full(threadIdx.x), 1);
      init_barrier(empty(threadIdx.x), 4 * S::kGroups);
    }
  }

  // The producer's side: returns the stage to fill, and the barrier for its copies.
  FP4_DEVICE uint32_t claim(uint32_t& barrier) {
    wait_for_phase(empty(slot_), parity_ ^ 1);
    arrive_expecting(barrier = full(slot_), S::kStageBytes);
    return advance();
  }

  // The consumers' side. A stage is released once the wgmmas that read it are done, which is
  // known only while the next stage's run.
  FP4_DEVICE uint32_t acquire() {
    wait_for_phase(full(slot_), parity_);
    return warp_uniform(advance());
  }
  FP4_DEVICE void release(int stages_ago) const {
    const int slot = slot_ - 1 - stages_ago;
    if (threadIdx.x % kWarpSize == 0) arrive(empty(slot < 0 ? slot + S::kStages : slot));
  }

 private:
  FP4_DEVICE uint32_t full(int slot) const { return base_ + S::kRingBytes + 16 * slot; }
  FP4_DEVICE uint32_t empty(int slot) const { return full(slot) + 8; }
  FP4_DEVICE uint32_t advance() {
    const uint32_t stage = base_ + slot_ * S::kStageBytes;
    if (++slot_ == S::kStages) slot_ = 0, parity_ ^= 1;
    return stage;
  }

  uint32_t base_;
  int slot_ = 0;
  uint32_t parity_ = 0;
};

// The first of the two neighbouring rows of the tile that a consumer lane decodes.
FP4_DEVICE int own_tile_row() { return threadIdx.x / kWarpSize * 16 + threadIdx.x % kWarpSize / 4 * 2; }

// Where a piece of one of this lane's rows lies within a stage, under the 64-byte swizzle.
template <class S>
FP4_DEVICE uint32_t own_piece_offset(int row, int piece) {
  const int tile_row = own_tile_row();
  return S::kCodesOffset + (tile_row + row) * kCodeBoxBytes + (piece ^ (tile_row >> 1 & 3)) * 16;
}

struct Schedule {
  int row_tiles, token_tiles, tiles, k_split, stages, parts;
};

// What one block does for one tile.
struct Work {
  int slice, first_row, first_token, first_stage, end_stage;
};

// Calls `body` for each of this block's tiles.
template <class S, class Body>
FP4_DEVICE void for_each_tile(const Schedule& s, Body body) {
  // Blocks that run together share a panel of tokens and a run of rows, so both stay in L2.
  constexpr uint32_t kPanel = 1024 / S::kTokens;
  const uint32_t rank = blockIdx.x % s.k_split, per_slice = s.row_tiles * s.token_tiles;
  for (uint32_t tile = blockIdx.x / s.k_split; tile < s.tiles; tile += gridDim.x / s.k_split) {
    const uint32_t slice = tile / per_slice, in_slice = tile % per_slice;
    const uint32_t panel_start = in_slice / s.row_tiles / kPanel * kPanel;
    const uint32_t in_panel = in_slice - panel_start * s.row_tiles;
    const uint32_t width = min(kPanel, s.token_tiles - panel_start);
    body(Work{int(slice), int(in_panel / width * S::kRows),
              int((panel_start + in_panel % width) * S::kTokens), int(s.stages * rank / s.k_split),
              int(s.stages * (rank + 1) / s.k_split)});
  }
}

template <class S>
FP4_DEVICE void produce(const BoxSource& w, const BoxSource& x, const Schedule& s, Ring<S> ring, const Knobs& kn) {
  w.prefetch_map();
  x.prefetch_map();
  bool started = false;
  for_each_tile<S>(s, [&](const Work& work) {
    if (!started) {
      for (int i = work.first_stage; i < min(work.end_stage, work.first_stage + kn.v[0]); ++i)
        w.prefetch(work.slice, work.first_row, i * kCodeBoxBytes);
      wait_for_previous_kernel();
      if (kn.v[2] == 1) let_next_kernel_start();
      started = true;
    }
    for (int part = 0; part < s.parts; ++part) {
      for (int i = work.first_stage; i < work.end_stage; ++i) {
        uint32_t barrier;
        const uint32_t stage = ring.claim(barrier);
        w.copy(stage + S::kCodesOffset, barrier, work.slice, work.first_row, i * kCodeBoxBytes);
#pragma unroll
        for (int box = 0; box < S::kTokenBoxes; ++box) {
          x.copy(stage + box * S::kTokenBoxSize, barrier, work.slice * s.parts + part,
                 work.first_token, (i * S::kTokenBoxes + box) * kTokenBoxBytes);
        }
      }
    }
  });
  let_next_kernel_start();
}

// Adds up a cluster's partial sums. Each warp finishes its own rows, for a share of the tokens.
template <class S>
FP4_DEVICE void reduce_and_store(const float (&sums)[S::kTokens / 8][4], uint32_t shared, int k_split,
                                 const FragmentStore& store, int first_token) {
  constexpr int kConsumers = S::kGroups * kGroupThreads;
  const auto slot = [&](int fragment) { return shared + (fragment * kConsumers + threadIdx.x) * 16; };
  // Other warpgroups may still be reading the ring.
  asm volatile("bar.sync 1, %0;" ::"n"(kConsumers) : "memory");
#pragma unroll
  for (int i = 0; i < S::kTokens / 8; ++i) store_shared(slot(i), sums[i]);
  sync_cluster();
  for (int i = (blockIdx.x + threadIdx.x / kWarpSize) % k_split; i < S::kTokens / 8; i += k_split) {
    float4 parts[kWgmmaMaxSplit];
#pragma unroll
    for (int rank = 0; rank < kWgmmaMaxSplit; ++rank)
      parts[rank] = rank < k_split ? load_from_block(slot(i), rank) : float4{};
    float total[1][4] = {};
#pragma unroll
    for (const float4& v : parts)
      total[0][0] += v.x, total[0][1] += v.y, total[0][2] += v.z, total[0][3] += v.w;
    store(first_token + 8 * i, total);
  }
  meet_cluster();  // a block's shared memory must outlive its readers
}

template <class Math, class S = typename Math::S>
__global__ void __launch_bounds__(S::kThreads, S::kBlocksPerSm)
    pipeline_kernel(const __grid_constant__ BoxSource w, const __grid_constant__ BoxSource x,
                    const __grid_constant__ Product p, const __grid_constant__ Schedule s,
                    const __grid_constant__ typename Math::Arguments arguments, const __grid_constant__ Knobs kn) {
  extern __shared__ __align__(1024) uint8_t shared_bytes[];
  const uint32_t shared = __cvta_generic_to_shared(shared_bytes);
  Ring<S> ring(shared);
  ring.init_barriers();
  __syncthreads();

  if (warp_uniform(threadIdx.x / kGroupThreads) == S::kGroups) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(S::kProducerRegisters));
    if (threadIdx.x == S::kGroups * kGroupThreads) produce<S>(w, x, s, ring, kn);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(S::kConsumerRegisters));
    for_each_tile<S>(s, [&](const Work& work) {
      const Math math(p, work);
      wait_for_previous_kernel();
      const FragmentStore store(p, work.slice, work.first_row + own_tile_row(), Math::kCorrection);
      float sums[S::kTokens / 8][4] = {};
      for (int part = 0; part < s.parts; ++part) math.accumulate(arguments, ring, sums);
      const int first_token = work.first_token + threadIdx.x % 4 * 2;
      if (s.k_split == 1) {
        store(first_token, sums);
      } else {
        reduce_and_store<S>(sums, shared, s.k_split, store, first_token);
      }
    });
  }
}

// `x` holds `x_row_bytes` of each token as the tensor cores read them, in `parts` planes a slice.
template <class Math, class S = typename Math::S>
void launch_pipeline(const Product& p, int64_t x_row_bytes, int parts, const Plan& plan,
                     const typename Math::Arguments& arguments, const Queue& queue) {
  Operand planes = p.x;
  planes.slice_stride /= parts;
  const int row_tiles = int(ceil_div(p.n, S::kRows)), token_tiles = int(ceil_div(p.m, S::kTokens));
  const Schedule schedule = {row_tiles, token_tiles, int(p.slices) * row_tiles * token_tiles,
                             plan.k_split, int(ceil_div(p.k, kWgmmaStageK)), parts};
  launch<pipeline_kernel<Math>>(
      queue, {dim3(plan.blocks), S::kThreads, S::kRingBytes + S::kBarrierBytes, plan.k_split},
      make_box_source(p.w, {p.slices, p.n, p.k / 2}, S::kRows, kCodeBoxBytes),
      make_box_source(planes, {p.slices * parts, p.m, x_row_bytes}, S::kTokens, kTokenBoxBytes), p,
      schedule, arguments, knobs());
}

// Fetches to L2 the scales that a quad needs for one row, a sector per lane and step.
template <Format kFormat>
FP4_DEVICE void prefetch_scales(const Product& p, const uint8_t* row, const Work& work) {
  constexpr int kPerStage = kWgmmaStageK / block_size(kFormat);
  const ScaleLayout layout = p.w.scales.layout;
  // In the tiled layouts a warp's rows share their lines, but a line has few columns.
  const int step = layout == ScaleLayout::row ? 32 : 4;
  const int end = min(work.end_stage * kPerStage, int(p.k) / block_size(kFormat));
  for (int column = work.first_stage * kPerStage + threadIdx.x % 4 * step; column < end; column += 4 * step)
    prefetch_to_l2(row + scale_column_offset(layout, column));
}

}  // namespace fp4::cuda::sm90
