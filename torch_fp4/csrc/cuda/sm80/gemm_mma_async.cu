// The pipelined mma.sync GEMM for sm_80 and later.
//
// Shapes: dense or grouped, with k a multiple of 32. It is meant for 8 tokens or more, on GPUs that
//   have no wgmma. The weights may be FP4 or FP8.
// Layout: cp.async brings codes, scales and x into a ring of pipeline stages (async_stage.cuh).
//   Lane 4g + t unpacks piece t (32 consecutive elements) of two weight rows in every 16, and reads
//   the same piece of token g in every 8.
// Work split: a block owns a tile, and its warps share out the rows. So each weight is unpacked
//   once for up to 128 tokens. With few tiles, several blocks split k and write float32 sums, which
//   finish.cu adds up in a fixed order. It adds up the bfloat16 parts of wider x in the same way.
// Limit: memory bandwidth up to about 32 tokens, and then the tensor cores.
#include "cuda/common/divisor.cuh"
#include "cuda/common/epilogue.cuh"
#include "cuda/kernels.cuh"
#include "cuda/sm80/async_stage.cuh"
#include "cuda/sm80/async_weights.cuh"

namespace fp4::cuda::async {
namespace {

static_assert(kStageK == TileScales::kSide);

struct Parameters {
  Divisor k_split, terms;  // a term is one share of k for one part of x
  int stages;
  Strides strides;
  PartialSums sums;  // with null data if a block has a whole sum
  Product p;
};

template <class S>
using Sums = float[S::kRowTiles][S::kTokenTiles][4];

// `scales` are those of the lane's piece of each of its rows.
template <class Weights, class S>
FP4_DEVICE void multiply_stage(const typename S::Stage& stage,
                               const Pair (&scales)[2 * S::kRowTiles], int tokens, Sums<S>& sums) {
  const int quad = lane() / 4, first_chunk = swizzled(quad, lane() % 4 * 4);
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    Pair w[2 * S::kRowTiles][4];
#pragma unroll
    for (int i = 0; i < 2 * S::kRowTiles; ++i)
      Weights::unpack(stage.own_run(i, word / 2), word % 2,
                      broadcast_half(scales[i], scale_of_word<S::kFormat>(word)), w[i]);
#pragma unroll
    for (int j = 0; j < S::kTokenTiles; ++j) {
      // In the largest tile, the branches also keep ptxas from loading so far ahead that it spills.
      if (S::kTokenTiles > 8 && j > 0 && j % 4 == 0 && tokens <= 8 * j) break;
      const uint4 x = stage.x[8 * j + quad][first_chunk ^ word];
#pragma unroll
      for (int pair = 0; pair < 4; pair += 2) {
#pragma unroll
        for (int i = 0; i < S::kRowTiles; ++i)
          mma<Weights::kType>(sums[i][j], w[2 * i] + pair, w[2 * i + 1] + pair, &x.x + pair);
      }
    }
  }
}

template <class Weights, class S>
FP4_DEVICE void accumulate(const Parameters& in, const Work& work, Sums<S>& sums) {
  extern __shared__ uint4 shared[];
  const auto* ring = reinterpret_cast<const typename S::Stage*>(shared);
  const bool has_tiles = Weights::kStored == Dtype::e4m3 && in.p.w_tile_scales.data;
  StageCopier<S> copier(in.p, in.strides, work);
  copier.prefetch();
  TileUnits units(in.p, S::own_row());
  wait_for_previous_kernel();

  if (has_tiles) units.request(work.first_stage, true);
#pragma unroll 1
  for (int slot = 0; slot < S::kSlots - 1; ++slot) copier.copy_next(ring[slot]);
  let_next_kernel_start();

#pragma unroll 1
  for (int stage = work.first_stage, slot = 0; stage < work.end_stage; ++stage) {
    uint32_t absent_scale = kUnitScale;
    if (has_tiles) {
      const float factor = units.enter(absent_scale);
#pragma unroll
      for (auto& row_tile : sums) scale_sums(row_tile, factor);
      units.request(stage + 1, stage + 1 < work.end_stage);
    }
    // After the barrier this stage has arrived, and every warp has left the one before.
    wait_for_chunk_groups<S::kSlots - 2>();
    __syncthreads();
    copier.copy_next(ring[(slot ? slot : S::kSlots) - 1]);

    Pair scales[2 * S::kRowTiles];
#pragma unroll
    for (int i = 0; i < 2 * S::kRowTiles; ++i)
      scales[i] =
          Weights::scales(copier.has_scales() ? copier.scales(ring[slot], i) : absent_scale);
    multiply_stage<Weights, S>(ring[slot], scales, work.end_token - work.first_token, sums);
    slot = slot + 1 < S::kSlots ? slot + 1 : 0;
  }
  const float factor = (has_tiles ? units.unit() : 1) * Weights::kCorrection;
#pragma unroll
  for (auto& row_tile : sums) scale_sums(row_tile, factor);
}

template <class S>
FP4_DEVICE void write_partial_sums(const Parameters& in, const Work& work, const Sums<S>& sums) {
  const int first_token = work.first_token + lane() % 4 * 2;
  float* first = in.sums.at(in.terms.remainder(blockIdx.z), work.slice, first_token) + S::own_row();
#pragma unroll
  for (int j = 0; j < 2 * S::kTokenTiles; ++j) {
    const int token = j / 2 * 8 + j % 2;
#pragma unroll
    for (int i = 0; i < S::kRowTiles; ++i) {
      const float (&fragment)[4] = sums[i][j / 2];
      if (first_token + token < in.sums.tokens && S::own_row() + 16 * i < in.sums.row_length)
        *reinterpret_cast<float2*>(first + token * in.sums.row_length + 16 * i) = {
            fragment[j % 2], fragment[2 + j % 2]};
    }
  }
}

// One epilogue serves the tiles of rows in turn, to keep the code short.
template <class S>
FP4_DEVICE void store_results(const Product& p, const Work& work, Sums<S>& sums) {
  FragmentStore<true> next(p, {work.slice, work.first_token, work.end_token}, S::own_row(), 1);
#pragma unroll 1
  for (int i = 0; i < S::kRowTiles; ++i) {
    const FragmentStore<true> store = next;
    if (S::kRowTiles > 1) next.move_down(16);
    store(work.first_token + lane() % 4 * 2, sums[0]);
#pragma unroll
    for (int row_tile = 1; row_tile < S::kRowTiles; ++row_tile) {
#pragma unroll
      for (int j = 0; j < 4 * S::kTokenTiles; ++j)
        sums[row_tile - 1][j / 4][j % 4] = sums[row_tile][j / 4][j % 4];
    }
  }
}

// The grid is [tiles of tokens][tiles of rows][slices and terms].
template <class Weights, class S>
__global__ void __launch_bounds__(S::kThreads, 2)
    mma_async_kernel(const __grid_constant__ Parameters in) {
  const Product& p = in.p;
  uint32_t part = in.terms.remainder(blockIdx.z);
  const uint32_t share = in.k_split.peel(part);
  Group group = whole_slice(p, in.terms.quotient(blockIdx.z));
  int first_token = blockIdx.x * S::kTokens;
  const GridPlace place = {blockIdx.x, gridDim.x, blockIdx.y, gridDim.y, threadIdx.x, S::kThreads};
  if (p.grouped && !find_group<S::kTokens>(p, place, group, first_token)) return;
  const Work work = {warp_uniform(group.slice),
                     warp_uniform(first_token),
                     warp_uniform(group.end),
                     int(part),
                     int(in.k_split.quotient(in.stages * share)),
                     int(in.k_split.quotient(in.stages * (share + 1)))};

  Sums<S> sums = {};
  accumulate<Weights, S>(in, work, sums);
  if (in.sums.data) return write_partial_sums<S>(in, work, sums);
  store_results<S>(p, work, sums);
}

template <class Weights>
void launch_tile(const Parameters& in, const Plan& plan, const Queue& queue) {
  const Product& p = in.p;
  with_tile<kAsyncTiles>(plan.tile, [&](auto rows, auto tokens) {
    if constexpr (async_takes({rows(), tokens()}, Weights::kStored)) {
      using S = Shape<Weights, rows(), tokens()>;
      const dim3 blocks(most_token_tiles(p, tokens()), ceil_div(p.n, rows()),
                        slices_of_x(p) * in.terms.value);
      launch<mma_async_kernel<Weights, S>>(
          queue, {blocks, S::kThreads, S::kSlots * sizeof(typename S::Stage)}, in);
    }
  });
}

void launch_weights(const Parameters& in, const Plan& plan, const Queue& queue) {
  if (has_fp8_weights(in.p)) return launch_tile<Fp8Weights>(in, plan, queue);
  with_operand_types(in.p, [&](auto format, auto type) {
    launch_tile<Fp4Weights<format(), type()>>(in, plan, queue);
  });
}

}  // namespace
}  // namespace fp4::cuda::async

void fp4::cuda::launch_mma_async(const Product& given, const Plan& plan, Scratch& scratch,
                                 const Queue& queue) {
  using namespace async;
  const Product p = plan.x_pass ? widen_x(given, scratch, queue) : given;
  const int parts = x_parts(given), terms = parts * plan.k_split;
  const int64_t chunk = terms > 1 ? std::min(async_chunk_tokens(p, terms), p.m) : p.m;
  PartialSums sums = {nullptr, terms, p.slices, chunk, round_up(p.n, kFinishColumns)};
  if (terms > 1) sums.data = static_cast<float*>(scratch.allocate(sums.bytes()));
  Parameters in = {
      Divisor(plan.k_split), Divisor(terms), int(ceil_div(p.k, kStageK)), Strides(p), sums, p};
  for (Corner at; at.token < p.m; at.token += chunk) {
    in.p.x.data = p.x.row(0, at.token);
    in.p.m = in.sums.tokens = std::min(p.m - at.token, chunk);
    launch_weights(in, plan, queue);
    if (sums.data) launch_finish(p, in.sums, at, queue);
  }
}
