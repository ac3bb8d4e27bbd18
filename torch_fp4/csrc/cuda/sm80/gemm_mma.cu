// The general mma.sync GEMM for sm_80 and later.
//
// Shapes: any GEMM, in any layout. It is meant for few tokens and for small problems.
// Layout: weights and x go straight from global memory to the registers of the lane that multiplies
//   them. In each 128 of k, lane 4g + t takes piece t (32 consecutive elements) of two weight rows
//   and of token g. So a block converts or quantises each element of x only once.
// Work split: a block owns a tile of weight rows by tokens. Its warps split k, taking 128 at a time
//   in turn. They synchronise only to reduce their accumulators, which they do in a fixed order.
// Limit: latency.
#include "cuda/common/activations.cuh"
#include "cuda/common/epilogue.cuh"
#include "cuda/common/row_steps.cuh"
#include "cuda/kernels.cuh"

namespace fp4::cuda {
namespace {

struct Parameters {
  Product p;
  RowSteps code_steps, scale_steps;
  bool whole_pieces;  // a piece's codes are one aligned load, and so are its scales
  int parts;
  int64_t token_tiles, first_token_tile, first_slice;
};

// A lane's rows: two neighbours in each 16.
template <Format kFormat, int kRowTiles>
class WeightRows {
 public:
  FP4_DEVICE WeightRows(const Parameters& in, int64_t slice, int64_t first_row)
      : in_(in),
        first_(in.p.w, slice, in.p.stored_row(first_row)),
        rows_left_(min(in.p.n - first_row, int64_t(64))) {}

  FP4_DEVICE void prefetch(const PieceOffsets<kFormat>& at) const {
    for_each_row(at, [](int, int, bool present, const PackedRow& piece) {
      prefetch_to_l2_if(present, piece.codes), prefetch_to_l2_if(present, piece.scales);
    });
  }

  // What lies past the end reads as zeros.
  FP4_DEVICE void load_pieces(const PieceOffsets<kFormat>& at,
                              PackedPiece (&w)[kRowTiles][2]) const {
    if (in_.whole_pieces) {
      for_each_row(at, [&](int tile, int row, bool present, const PackedRow& piece) {
        w[tile][row] = {};
        load_once_if(present, piece.codes, w[tile][row].words);
        load_if<kScalesPerPiece<kFormat>>(present, piece.scales, w[tile][row].scales);
      });
    } else {
      for_each_row(at, [&](int tile, int row, bool present, const PackedRow& piece) {
        w[tile][row] = load_halves<kFormat>(piece, present ? at.halves : 0);
      });
    }
  }

 private:
  template <class Body>
  FP4_DEVICE void for_each_row(const PieceOffsets<kFormat>& at, Body body) const {
    const PackedRow first = first_.plus(at.codes, at.scales);
    const int rows = at.halves ? rows_left_ : 0;
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      const int tile = i / 2, row = i % 2;
      body(tile, row, 16 * tile + row < rows,
           first.plus(in_.code_steps.to(tile, row), in_.scale_steps.to(tile, row)));
    }
  }

  const Parameters& in_;
  PackedRow first_;
  int rows_left_;
};

// A step may accumulate up to three parts of x.
constexpr int kStepsPerChain = kLongestChain / (4 * kMmaWarpK);

// Moves a lane's accumulators to shared memory, and adds them to its earlier ones if there are any.
template <int kRowTiles, int kTokenTiles>
FP4_DEVICE void set_aside(float (&sums)[kRowTiles][kTokenTiles][4], bool has_earlier, float4* to) {
#pragma unroll
  for (int f = 0; f < kRowTiles * kTokenTiles; ++f, to += kWarpSize) {
    float (&own)[4] = sums[f / kTokenTiles][f % kTokenTiles];
    if (has_earlier) own[0] += to->x, own[1] += to->y, own[2] += to->z, own[3] += to->w;
    *to = {own[0], own[1], own[2], own[3]};
    own[0] = own[1] = own[2] = own[3] = 0;
  }
}

// Each warp finishes a share of one row tile.
template <int kRowTiles, int kTokenTiles, class Store>
FP4_DEVICE void add_up_and_store(const float4* partial_sums, const Store& store,
                                 int64_t first_token) {
  constexpr int kFragments = kRowTiles * kTokenTiles;
  const uint32_t warp = threadIdx.y, warps = blockDim.y;
#pragma unroll 1
  for (uint32_t j = warp / kRowTiles; j < kTokenTiles; j += warps / kRowTiles) {
    const float4* terms =
        partial_sums + (warp % kRowTiles * kTokenTiles + j) * kWarpSize + threadIdx.x;
    float total[1][4] = {};
#pragma unroll 4
    for (int other = 0; other < warps; ++other) {
      const float4 v = terms[other * kFragments * kWarpSize];
      total[0][0] += v.x, total[0][1] += v.y, total[0][2] += v.z, total[0][3] += v.w;
    }
    store(first_token + 8 * j, total);
  }
}

template <Source kSource, int kRowTiles, int kTokenTiles>
constexpr int kMaxThreads = mma_max_warps({16 * kRowTiles, 8 * kTokenTiles}, kSource) * kWarpSize;

// The smallest tile fits in 64 registers, except on sm_80.
template <Source kSource, int kRowTiles>
#if __CUDA_ARCH__ >= 900
constexpr int kMinBlocks = is_direct(kSource) && kRowTiles == 1 ? 2 : 1;
#else
constexpr int kMinBlocks = 1;
#endif

template <Format kFormat, Source kSource, int kRowTiles, int kTokenTiles>
__global__ void __launch_bounds__(kMaxThreads<kSource, kRowTiles, kTokenTiles>,
                                  kMinBlocks<kSource, kRowTiles>)
    mma_kernel(const __grid_constant__ Parameters in) {
  extern __shared__ float4 partial_sums[];  // [warp][row tile][token tile][lane]
  const Product& p = in.p;
  const uint32_t quad = threadIdx.x / 4, member = threadIdx.x % 4, warp = threadIdx.y,
                 warps = blockDim.y;
  const int64_t first_row = int64_t(blockIdx.x) * 16 * kRowTiles + 2 * quad;
  const int64_t token_tile = in.first_token_tile + blockIdx.y;
  Group group = whole_slice(p, in.first_slice + blockIdx.z);
  int64_t first_token = token_tile * 8 * kTokenTiles;
  const GridPlace place = {token_tile, in.token_tiles,    blockIdx.x,
                           gridDim.x,  thread_in_block(), threads_in_block()};
  if (p.grouped && !find_group<8 * kTokenTiles>(p, place, group, first_token)) return;

  int64_t k = warp * kMmaWarpK + member * kPiece;
  const WeightRows<kFormat, kRowTiles> rows(in, group.slice, first_row);
  const PieceOffsets<kFormat> first_piece(p.w, k, p.k);
  if (kStartsEarly) rows.prefetch(first_piece);
  wait_for_previous_kernel();
  let_next_kernel_start();

  // Only these tiles have the registers to load weights a step ahead. A GEMM that starts early has
  // prefetched its first step, and on Hopper it rarely has many more.
  constexpr bool kLoadsAhead = !kStartsEarly && is_direct(kSource) && kRowTiles == 2;
  PackedPiece w[kRowTiles][2], next[kRowTiles][2];
  rows.load_pieces(first_piece, w);
  const FragmentStore<kSource != Source::wide> store(p, group, first_row + warp % kRowTiles * 16,
                                                     kSumCorrection<kFormat>);

  constexpr int kFragments = kRowTiles * kTokenTiles;
  float4* own_sums = partial_sums + warp * kFragments * kWarpSize + threadIdx.x;
  float sums[kRowTiles][kTokenTiles][4] = {};
  for (uint32_t steps = 1;; ++steps) {
#pragma unroll 1
    for (int part = 0; part < (kSource == Source::wide ? in.parts : 1); ++part) {
      // Tokens past the end repeat the last one; their sums are dropped.
      Pair x[kTokenTiles][kPiece / 2];
#pragma unroll
      for (int j = 0; j < kTokenTiles; ++j) {
        const int64_t token = min(first_token + 8 * j + quad, p.m - 1);
        load_activations<kFormat, kSource>(p, group.slice, token, k, part, x[j]);
      }
      if constexpr (kLoadsAhead) {
        const int64_t next_k = k + warps * kMmaWarpK + zero_after(x[kTokenTiles - 1][15]);
        rows.load_pieces(PieceOffsets<kFormat>(p.w, next_k, p.k), next);
      }
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i)
        multiply_piece<kFormat, operand_type(kSource)>(w[i], x, sums[i]);
    }
    k += warps * kMmaWarpK;
    const bool is_last = k - member * kPiece >= p.k;
    if (is_last || steps % kStepsPerChain == 0) set_aside(sums, steps > kStepsPerChain, own_sums);
    if (is_last) break;
    if (!kLoadsAhead) rows.load_pieces(PieceOffsets<kFormat>(p.w, k, p.k), next);
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) w[i / 2][i % 2] = next[i / 2][i % 2];
  }
  __syncthreads();
  add_up_and_store<kRowTiles, kTokenTiles>(partial_sums, store, first_token + 2 * member);
}

void launch_tile(const Parameters& in, Tile tile, const Grid& grid, const Queue& queue) {
  with_format_and_source(in.p, [&](auto format, auto source) {
    with_tile<kMmaTiles>(tile, [&](auto rows, auto tokens) {
      constexpr Source kSource = decltype(source)::value;
      if constexpr (mma_max_warps({rows(), tokens()}, kSource) > 0)
        launch<mma_kernel<decltype(format)::value, kSource, rows() / 16, tokens() / 8>>(queue, grid,
                                                                                        in);
    });
  });
}

}  // namespace

void launch_mma(const Product& p, const Plan& plan, const Queue& queue) {
  Parameters in = {p,
                   RowSteps::of_codes(p),
                   RowSteps::of_scales(p),
                   has_whole_pieces(p),
                   x_parts(p),
                   most_token_tiles(p, plan.tile.tokens)};
  const int64_t slices = slices_of_x(p), token_tiles = in.token_tiles;
  for (in.first_slice = 0; in.first_slice < slices; in.first_slice += kMaxGridSide) {
    for (in.first_token_tile = 0; in.first_token_tile < token_tiles;
         in.first_token_tile += kMaxGridSide) {
      const dim3 blocks(ceil_div(p.n, plan.tile.rows),
                        std::min(token_tiles - in.first_token_tile, kMaxGridSide),
                        std::min(slices - in.first_slice, kMaxGridSide));
      const Grid grid = {blocks, dim3(kWarpSize, plan.k_split),
                         sizeof(float) * plan.tile.rows * plan.tile.tokens * plan.k_split};
      launch_tile(in, plan.tile, grid, queue);
    }
  }
}

}  // namespace fp4::cuda
