// The pipelined mma.sync GEMM for sm_80 and later.
//
// Shapes: dense or grouped, with k a multiple of 32. It is meant for 8 tokens or more, on GPUs that
//   have no wgmma. The weights may be FP4 or FP8.
// Layout: cp.async brings codes and x into a ring of pipeline stages, each 128 of k. Lane 4g + t
//   unpacks piece t (32 consecutive elements) of two weight rows in every 16, and reads the same
//   piece of token g in every 8. Scales have any alignment, so they come by plain loads.
// Work split: a block owns a tile, and its warps share out the rows. So each weight is unpacked
//   once for up to 64 tokens. With few tiles, several blocks split k and write float32 sums, which
//   finish.cu adds up in a fixed order. It adds up the bfloat16 parts of wider x in the same way.
// Limit: memory bandwidth up to about 32 tokens, and then the tensor cores.
#include "cuda/common/divisor.cuh"
#include "cuda/common/epilogue.cuh"
#include "cuda/common/row_steps.cuh"
#include "cuda/kernels.cuh"
#include "cuda/sm80/async_weights.cuh"

namespace fp4::cuda {
namespace {

constexpr int kStageK = kMmaWarpK;
constexpr int kTokenChunks = 2 * kStageK / sizeof(uint4);
static_assert(kStageK == TileScales::kSide);

template <class Weights, int kTileRows, int kTileTokens>
struct Shape {
  static constexpr Tile kTile = {kTileRows, kTileTokens};
  static constexpr int kRows = kTileRows, kTokens = kTileTokens;
  static constexpr int kWarps = async_warps(kTile), kThreads = kWarps * kWarpSize;
  static constexpr int kRowTiles = kRows / kWarps / 16, kTokenTiles = kTokens / 8;
  static constexpr int kStages = async_stages(kTile, Weights::kStored);
  static constexpr int kPieceChunks = bits_per_element(Weights::kStored) / 4;

  struct Stage {
    uint4 codes[kWarps][2 * kRowTiles][kPieceChunks][kWarpSize];  // as the lanes read them
    uint4 x[kTokens][kTokenChunks];                               // see `swizzled`
  };
  static_assert(sizeof(Stage) == async_stage_bytes(kTile, Weights::kStored));
};

// Where a token keeps a chunk. A quarter warp reads one word of each piece of two tokens, and this
// puts those in different banks.
FP4_DEVICE uint32_t swizzled(uint32_t token, uint32_t chunk) {
  return chunk ^ (token % 2 * 2 + chunk / 8);
}

struct Parameters {
  Divisor k_split, parts;
  int stages;
  RowSteps code_steps, scale_steps;
  int64_t part_bytes;
  PartialSums sums;  // with null data if a block has a whole sum
  Product p;
};

// What one block does. Its grid is [tiles of tokens][tiles of rows][slice, part, share of k].
struct Work {
  Group group;
  int first_token, first_row;  // the row is the first of a lane's own
  int part, term, first_stage, end_stage;
};

// Copies a thread's share of each stage in turn. What lies past an edge becomes zeros.
template <class S>
class StageCopier {
  using Stage = typename S::Stage;
  static constexpr int kCodeBytes = 4 * S::kPieceChunks * sizeof(uint4);  // of a row in a stage
  static constexpr int kTokensAtOnce = S::kThreads / kTokenChunks;

 public:
  FP4_DEVICE StageCopier(const Parameters& in, const Work& work)
      : in_(in),
        rows_left_(int(in.p.n) - work.first_row),
        tokens_left_(int(work.group.end) - work.first_token - own_token()),
        k_left_(min(work.end_stage * kStageK, int(in.p.k)) - work.first_stage * kStageK),
        codes_(in.p.w.row(work.group.slice, in.p.stored_row(work.first_row)) +
               work.first_stage * kCodeBytes + lane() % 4 * sizeof(uint4)),
        x_(in.p.x.row(work.group.slice, work.first_token + own_token()) +
           work.part * in.part_bytes + 2 * work.first_stage * kStageK +
           own_chunk() * sizeof(uint4)) {}

  FP4_DEVICE void prefetch() const {
#pragma unroll
    for (int i = 0; i < 2 * S::kRowTiles; ++i)
      prefetch_to_l2_if(lane() % 4 == 0 && has_row(i), codes_ + in_.code_steps.to(i / 2, i % 2));
  }

  FP4_DEVICE void copy_next(uint32_t stage) {
    if (k_left_ > 0) copy_codes(stage), copy_x(stage);
    commit_chunks();
    codes_ += kCodeBytes, x_ += 2 * kStageK, k_left_ -= kStageK;
  }

 private:
  static FP4_DEVICE int own_token() { return threadIdx.x / kTokenChunks; }
  static FP4_DEVICE int own_chunk() { return threadIdx.x % kTokenChunks; }
  FP4_DEVICE bool has_row(int i) const { return i / 2 * 16 + i % 2 < rows_left_; }

  // A quad copies 64 consecutive bytes at a time.
  FP4_DEVICE void copy_codes(uint32_t stage) const {
    const uint32_t own = stage + threadIdx.x / kWarpSize * sizeof(Stage::codes[0]);
#pragma unroll
    for (int j = 0; j < S::kPieceChunks; ++j) {
      const int chunk = 4 * j + lane() % 4, piece = chunk / S::kPieceChunks;
      const uint32_t to =
          own + (chunk % S::kPieceChunks * kWarpSize + lane() / 4 * 4 + piece) * sizeof(uint4);
#pragma unroll
      for (int i = 0; i < 2 * S::kRowTiles; ++i)
        copy_chunk_or_zeros(to + i * sizeof(Stage::codes[0][0]),
                            codes_ + in_.code_steps.to(i / 2, i % 2) + 4 * j * sizeof(uint4),
                            has_row(i) && piece * kPiece < k_left_);
    }
  }

  FP4_DEVICE void copy_x(uint32_t stage) const {
    const uint32_t to = stage + offsetof(Stage, x) + own_token() * sizeof(Stage::x[0]) +
                        swizzled(own_token(), own_chunk()) * sizeof(uint4);
#pragma unroll
    for (int token = 0; token < S::kTokens; token += kTokensAtOnce)
      copy_chunk_or_zeros(to + token * sizeof(Stage::x[0]),
                          row_address(x_, token, in_.p.x.row_stride),
                          token < tokens_left_ && 8 * own_chunk() < k_left_);
  }

  const Parameters& in_;
  int rows_left_, tokens_left_, k_left_;
  const uint8_t *codes_, *x_;
};

// The block scales of a lane's pieces, which it loads a stage ahead. Past an edge it keeps the last
// ones, since the codes are zeros there and the padding may hold NaN.
template <class Weights, class S>
class ScaleLoader {
  static constexpr int kPerPiece = kScalesPerPiece<Weights::kFormat>;
  static constexpr int kSectorStages = 32 / (4 * kPerPiece), kPrefetchStages = 8;

 public:
  FP4_DEVICE ScaleLoader(const Parameters& in, const Work& work)
      : in_(in),
        first_(in.p.w.scales.row(work.group.slice, in.p.stored_row(work.first_row))),
        rows_left_(in.p.w.scales.data ? int(in.p.n) - work.first_row : 0),
        end_piece_(min(4 * work.end_stage, int(uint32_t(in.p.k) / kPiece))) {
#pragma unroll
    for (uint32_t& scale : bytes) scale = Weights::kStored == Dtype::e4m3 ? kUnitScale : 0;
#pragma unroll
    for (int ahead = 0; ahead <= kPrefetchStages; ahead += kSectorStages)
      prefetch(work.first_stage + ahead);
  }

  FP4_DEVICE void request(int stage) {
    for_each_row(stage, [&](int i, bool present, const uint8_t* at) {
      load_if<kPerPiece>(present, at, bytes[i]);
    });
    if (stage % kSectorStages == 0) prefetch(stage + kPrefetchStages);
  }

  uint32_t bytes[2 * S::kRowTiles];

 private:
  // A quad's lanes read the same sectors, so they share out the rows.
  FP4_DEVICE void prefetch(int stage) const {
    for_each_row(stage, [&](int i, bool present, const uint8_t* at) {
      prefetch_to_l2_if(present && i % 4 == lane() % 4, at);
    });
  }

  template <class Body>
  FP4_DEVICE void for_each_row(int stage, Body body) const {
    const int piece = 4 * stage + lane() % 4, rows = piece < end_piece_ ? rows_left_ : 0;
    const uint8_t* first =
        first_ + uint32_t(scale_column_offset(in_.p.w.scales.layout, piece * kPerPiece));
#pragma unroll
    for (int i = 0; i < 2 * S::kRowTiles; ++i)
      body(i, i / 2 * 16 + i % 2 < rows, first + in_.scale_steps.to(i / 2, i % 2));
  }

  const Parameters& in_;
  const uint8_t* first_;
  int rows_left_, end_piece_;
};

template <class S>
using Sums = float[S::kRowTiles][S::kTokenTiles][4];

template <class Weights, class S>
FP4_DEVICE void multiply_stage(const typename S::Stage& stage,
                               const Pair (&scales)[2 * S::kRowTiles], Sums<S>& sums) {
  uint4 codes[2 * S::kRowTiles][S::kPieceChunks];
#pragma unroll
  for (int i = 0; i < 2 * S::kRowTiles; ++i) {
#pragma unroll
    for (int j = 0; j < S::kPieceChunks; ++j)
      codes[i][j] = stage.codes[threadIdx.x / kWarpSize][i][j][lane()];
  }
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    Pair w[2 * S::kRowTiles][4];
#pragma unroll
    for (int i = 0; i < 2 * S::kRowTiles; ++i) Weights::unpack(codes[i], word, scales[i], w[i]);
#pragma unroll
    for (int j = 0, quad = lane() / 4; j < S::kTokenTiles; ++j) {
      const uint4 x = Weights::arrange(stage.x[8 * j + quad][swizzled(quad, lane() % 4 * 4) ^ word]);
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
  const auto address = [&](int slot) { return uint32_t(__cvta_generic_to_shared(ring + slot)); };
  const bool has_tiles = Weights::kStored == Dtype::e4m3 && in.p.w_tile_scales.data;
  StageCopier<S> copier(in, work);
  copier.prefetch();
  ScaleLoader<Weights, S> loader(in, work);
  TileUnits units(in.p, work.first_row);
  wait_for_previous_kernel();

  loader.request(work.first_stage);
  if (has_tiles) units.request(work.first_stage, true);
#pragma unroll 1
  for (int slot = 0; slot < S::kStages - 1; ++slot) copier.copy_next(address(slot));
  let_next_kernel_start();

#pragma unroll 1
  for (int stage = work.first_stage, slot = 0; stage < work.end_stage; ++stage) {
    if (has_tiles) {
      const float factor = units.enter(loader.bytes[0]);
#pragma unroll
      for (int i = 0; i < 2 * S::kRowTiles; ++i) loader.bytes[i] = loader.bytes[0];
#pragma unroll
      for (auto& row_tile : sums) scale_sums(row_tile, factor);
      units.request(stage + 1, stage + 1 < work.end_stage);
    }
    Pair scales[2 * S::kRowTiles];
#pragma unroll
    for (int i = 0; i < 2 * S::kRowTiles; ++i) scales[i] = Weights::scales(loader.bytes[i]);
    loader.request(stage + 1);

    // After the barrier this stage has arrived, and every warp has left the one before.
    wait_for_chunk_groups<S::kStages - 2>();
    __syncthreads();
    copier.copy_next(address((slot ? slot : S::kStages) - 1));
    multiply_stage<Weights, S>(ring[slot], scales, sums);
    slot = slot + 1 < S::kStages ? slot + 1 : 0;
  }
  const float factor = (has_tiles ? units.unit() : 1) * Weights::kCorrection;
#pragma unroll
  for (auto& row_tile : sums) scale_sums(row_tile, factor);
}

template <class S>
FP4_DEVICE void write_partial_sums(const Parameters& in, const Work& work, const Sums<S>& sums) {
  const int first_token = work.first_token + lane() % 4 * 2;
  float* first = in.sums.at(work.term, work.group.slice, first_token) + work.first_row;
#pragma unroll
  for (int j = 0; j < 2 * S::kTokenTiles; ++j) {
    const int token = j / 2 * 8 + j % 2;
#pragma unroll
    for (int i = 0; i < S::kRowTiles; ++i) {
      const float (&fragment)[4] = sums[i][j / 2];
      if (first_token + token < in.sums.tokens && work.first_row + 16 * i < in.sums.row_length)
        *reinterpret_cast<float2*>(first + token * in.sums.row_length + 16 * i) = {
            fragment[j % 2], fragment[2 + j % 2]};
    }
  }
}

// One epilogue serves the tiles of rows in turn, to keep the code short.
template <class S>
FP4_DEVICE void store_results(const Product& p, const Work& work, Sums<S>& sums) {
  FragmentStore<true> next(p, work.group, work.first_row, 1);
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

template <class Weights, class S>
__global__ void __launch_bounds__(S::kThreads, 2)
    mma_async_kernel(const __grid_constant__ Parameters in) {
  const Product& p = in.p;
  uint32_t slice = blockIdx.z;
  const uint32_t share = in.k_split.peel(slice), part = in.parts.peel(slice);
  Work work = {whole_slice(p, slice),
               int(blockIdx.x * S::kTokens),
               int(blockIdx.y * S::kRows + threadIdx.x / kWarpSize * 16 * S::kRowTiles +
                   lane() / 4 * 2),
               int(part),
               int(part * in.k_split.value + share),
               int(in.k_split.quotient(in.stages * share)),
               int(in.k_split.quotient(in.stages * (share + 1)))};
  const GridPlace place = {blockIdx.x, gridDim.x, blockIdx.y, gridDim.y, threadIdx.x, S::kThreads};
  if (p.grouped && !find_group<S::kTokens>(p, place, work.group, work.first_token)) return;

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
                        slices_of_x(p) * in.parts.value * plan.k_split);
      launch<mma_async_kernel<Weights, S>>(
          queue, {blocks, S::kThreads, S::kStages * sizeof(typename S::Stage)}, in);
    }
  });
}

}  // namespace

void launch_mma_async(const Product& given, const Plan& plan, Scratch& scratch,
                      const Queue& queue) {
  const Product p = plan.x_pass ? widen_x(given, scratch, queue) : given;
  const int parts = x_parts(given), terms = parts * plan.k_split;
  PartialSums sums = {nullptr, terms, p.slices, p.m, round_up(p.n, kFinishColumns)};
  if (terms > 1) sums.data = static_cast<float*>(scratch.allocate(sums.bytes()));
  const Parameters in = {Divisor(plan.k_split),
                         Divisor(parts),
                         int(ceil_div(p.k, kStageK)),
                         RowSteps::of_codes(p),
                         RowSteps::of_scales(p),
                         p.slices * p.x.slice_stride,
                         sums,
                         p};
  if (has_fp8_weights(p)) {
    launch_tile<Fp8Weights>(in, plan, queue);
  } else {
    with_operand_types(p, [&](auto format, auto type) {
      launch_tile<Fp4Weights<format(), type()>>(in, plan, queue);
    });
  }
  if (sums.data) launch_finish(p, sums, {}, queue);
}

}  // namespace fp4::cuda
