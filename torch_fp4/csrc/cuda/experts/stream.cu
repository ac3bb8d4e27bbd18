// One projection of a layer of experts, on mma.sync, for sm_80 and later.
//
// Shapes: few tokens for each expert. A tile is 16 weight rows by up to 16 tokens.
// Layout: a block gathers the whole rows of a tile's tokens into shared memory. Weights go straight
//   from global memory to registers, and are loaded one step (256 of k) ahead.
// Work split: the tiles of all experts are numbered in one sequence, and each block takes a
//   contiguous range of equal length. When k is long, a team of warps shares a tile and splits k.
//   When k is short, each warp has its own tile and needs no barrier between tiles. A warp's loads
//   continue into the next tile while it finishes the current one.
// Limit: memory bandwidth.
#include "cuda/common/activations.cuh"
#include "cuda/experts/kernels.cuh"

namespace fp4::cuda {
namespace {

constexpr int kStepPieces = kStreamStepK / (4 * kPiece);    // of a lane, in each of its two rows
constexpr int kWarpSums = kStreamRows * kStreamTokens / 4;  // as float4

struct Parameters {
  Divisor row_tiles, steps;
  uint32_t token_bytes, partial_sums_bytes;
  uint32_t next_tile_codes, next_tile_scales;  // in bytes, to a team's next
  Projection projection;
};

// Blocks are [lane][warp of the team][team].
FP4_DEVICE int team() { return warp_uniform(threadIdx.z); }
FP4_DEVICE int member() { return warp_uniform(threadIdx.y); }
FP4_DEVICE int own_row(int tile) { return tile * kStreamRows + threadIdx.x / 4 * 2; }

// A run is consecutive tiles of one expert's rows that are multiplied with the same tokens.
struct Run {
  SortedTile tokens;
  int first_tile, end_tile;
};

// A block's range of the sequence of tiles.
class Runs {
 public:
  FP4_DEVICE explicit Runs(const Parameters& in) : in_(in) {
    // A short range must not straddle two experts, whose latencies would add up.
    const uint32_t count = load_from_l2(in.projection.routing.sorted.tile_count);
    const uint32_t spare = gridDim.x % max(count, 1);
    const uint32_t blocks = gridDim.x - (16 * spare <= gridDim.x ? spare : 0);
    const uint32_t total = count * in.row_tiles.value, share = total / blocks,
                   rest = total - share * blocks;
    const auto start = [&](uint32_t block) {
      return min(block * share + block * rest / blocks, total);
    };
    next_ = start(blockIdx.x), end_ = start(blockIdx.x + 1);
  }

  FP4_DEVICE bool take(Run& run) {
    if (next_ >= end_) return false;
    uint32_t index = next_;
    const uint32_t first = in_.row_tiles.peel(index),
                   length = min(end_ - next_, in_.row_tiles.value - first);
    const int4 tile =
        __ldcg(reinterpret_cast<const int4*>(in_.projection.routing.sorted.tiles + index));
    run = {{tile.x, tile.y, tile.z}, int(first), int(first + length)};
    next_ += length;
    return true;
  }

 private:
  const Parameters& in_;
  uint32_t next_, end_;
};

// What a lane needs for a step.
struct Step {
  PackedPiece pieces[kStepPieces][2] = {};
  PairTerms terms;  // only with the last step of a tile that this warp finishes
};

// A warp's position in a run, and the loads from there.
template <Format kFormat>
class WeightStream {
 public:
  FP4_DEVICE WeightStream(const Parameters& in, const Run& run)
      : tile(warp_uniform(run.first_tile + threadIdx.z)),
        step(member()),
        in_(in),
        expert_(warp_uniform(run.tokens.expert)),
        end_tile_(warp_uniform(run.end_tile)),
        first_step_(step),
        turn_(step),
        own_k_(in.projection.p.k - threadIdx.x % 4 * kPiece) {
    const Operand& w = in.projection.p.w;
    const int first_k = threadIdx.x % 4 * kPiece;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t row = in.projection.stored_row(own_row(tile)) + i * in.projection.next_row;
      rows_[i] = PackedRow(w.data + expert_ * w.slice_stride,
                           w.scales.data + expert_ * w.scales.slice_stride)
                     .plus(row * uint32_t(w.row_stride) + first_k / 2,
                           row * uint32_t(w.scales.row_stride) + first_k / block_size(kFormat));
    }
    move(step, 0, 0);
  }

  FP4_DEVICE bool has_more() const { return tile < end_tile_; }
  FP4_DEVICE bool ends_tile() const { return step + blockDim.y >= in_.steps.value; }
  // A team's warps take turns at the epilogue.
  FP4_DEVICE bool finishes_tile() const { return turn_ == 0; }

  FP4_DEVICE void advance() {
    const bool wraps = ends_tile();
    const int steps = wraps ? first_step_ - step : blockDim.y;
    move(steps, wraps ? in_.next_tile_codes : 0, wraps ? in_.next_tile_scales : 0);
    step += steps;
    if (wraps) tile += blockDim.z, turn_ = (turn_ ? turn_ : blockDim.y) - 1;
  }

  // Past the end of k the registers keep their old codes. Those are multiplied by zeros in x, and
  // their scale is cleared so that it cannot be NaN.
  FP4_DEVICE void load(Step& to) const {
#pragma unroll
    for (int i = 0; i < kStepPieces; ++i) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        PackedPiece& piece = to.pieces[i][row];
        load_once_if(has_piece(i), at(i, row).codes, piece.words);
        piece.scales = 0;
        load_if<kScalesPerPiece<kFormat>>(has_piece(i), at(i, row).scales, piece.scales);
      }
    }
    to.terms.load(in_.projection, expert_, own_row(tile),
                  has_more() && ends_tile() && finishes_tile());
  }

  int tile, step;

 private:
  static constexpr int kPieceStride = 4 * kPiece;

  FP4_DEVICE bool has_piece(int i) const {
    return has_more() && step * kStreamStepK + i * kPieceStride < own_k_;
  }
  FP4_DEVICE PackedRow at(int i, int row) const {
    return rows_[row].plus(i * kPieceStride / 2, i * kPieceStride / block_size(kFormat));
  }
  FP4_DEVICE void move(int steps, uint32_t code_bytes, uint32_t scale_bytes) {
#pragma unroll
    for (PackedRow& row : rows_)
      row = row.plus(uint32_t(code_bytes + steps * (kStreamStepK / 2)),
                     uint32_t(scale_bytes + steps * (kStreamStepK / block_size(kFormat))));
  }

  const Parameters& in_;
  int expert_, end_tile_, first_step_, turn_, own_k_;
  PackedRow rows_[2];
};

// Writes the tokens in decode_word's order, with word w of a quad's four pieces side by side. The
// first parts of all tokens come before any second parts.
template <Format kFormat, Dtype kDtype>
FP4_DEVICE void gather_tokens(const Parameters& in, const SortedTile& tile, uint8_t* to) {
  constexpr int kInFlight = 7;
  const Product& p = in.projection.p;
  int own_source = tile.first_row + min(lane(), tile.rows - 1);
  if (in.projection.is_first())
    own_source = load_from_l2(in.projection.routing.sorted.token_of_row + own_source);
  const int warps = blockDim.y * blockDim.z, end = tile.rows * in.steps.value;
  const int own_chunk = threadIdx.x / 16 * 16 + threadIdx.x % 4 * 4 + threadIdx.x / 4 % 4;
#pragma unroll 1
  for (int first = team() * blockDim.y + member(); first < end; first += kInFlight * warps) {
    FloatPiece<kExpertsSplitAs<kFormat, kDtype>, 8> eights[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      uint32_t token = first + i * warps;
      const uint32_t k = in.steps.peel(token) * kStreamStepK + 8 * threadIdx.x;
      const int source = __shfl_sync(kAllLanes, own_source, token);
      eights[i].set_chunk(0, load_or_zeros(token < tile.rows && k < uint32_t(p.k),
                                           row_address(p.x.data + 2 * k, source, p.x.row_stride)));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      uint32_t token = first + i * warps;
      const uint32_t chunk = in.steps.peel(token) * kWarpSize + own_chunk;
      if (token >= tile.rows) break;
#pragma unroll
      for (int part = 0; part < kExpertsParts<kFormat, kDtype>; ++part) {
        Pair pairs[4];
        to_word_order(eights[i], part, pairs);
        reinterpret_cast<uint4*>(to + (part * tile.rows + token) * in.token_bytes)[chunk] = {
            pairs[0], pairs[1], pairs[2], pairs[3]};
      }
    }
  }
}

// Columns past the tile's tokens repeat the last, and their sums are dropped.
template <Format kFormat, Dtype kType, int kCount>
FP4_DEVICE void multiply_step(const Step& w, int step, const uint4* const (&tokens)[kCount],
                              float (&sums)[kCount][4]) {
#pragma unroll
  for (int piece = 0; piece < kStepPieces; ++piece) {
    Pair x[kCount][kPiece / 2];
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) {
      const uint4 v = tokens[i / 4][(step * kStepPieces + piece) * 16 + i % 4 * 4];
#pragma unroll
      for (int j = 0; j < 4; ++j) x[i / 4][i % 4 * 4 + j] = (&v.x)[j];
    }
    multiply_piece<kFormat, kType>(w.pieces[piece], x, sums);
  }
}

// Gives one warp the team's sums, added in a fixed order. `buffer` alternates from tile to tile,
// so one barrier is enough.
template <int kCount>
FP4_DEVICE void add_team(float (&sums)[kCount][4], float4* buffer, bool receives) {
  const auto place = [&](int warp, int i) -> float4& { return buffer[(warp * 2 + i) * kWarpSize]; };
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    place(threadIdx.y, i) = {sums[i][0], sums[i][1], sums[i][2], sums[i][3]};
  sync_warps(1 + team(), blockDim.y);
  if (!receives) return;
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) sums[i / 4][i % 4] = 0;
#pragma unroll 2
  for (int warp = 0; warp < blockDim.y; ++warp) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float4 v = place(warp, i);
      sums[i][0] += v.x, sums[i][1] += v.y, sums[i][2] += v.z, sums[i][3] += v.w;
    }
  }
}

// `first` has the warp's first step. Tokens, or their parts, fill kCount of mma's fragments.
template <Format kFormat, Dtype kDtype, int kCount>
FP4_DEVICE void multiply_run(const Parameters& in, const Run& run, WeightStream<kFormat>& stream,
                             Step& first, uint8_t* shared) {
  constexpr int kResults = kCount / kExpertsParts<kFormat, kDtype>;
  const Product& p = in.projection.p;
  const int count = run.tokens.rows, quad = threadIdx.x / 4, first_token = threadIdx.x % 4 * 2;
  const uint4* tokens[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int column = i / kResults * count + min(i % kResults * 8 + quad, count - 1);
    tokens[i] =
        reinterpret_cast<const uint4*>(shared + in.partial_sums_bytes + column * in.token_bytes) +
        threadIdx.x % 4;
  }
  const uint32_t stride = 2 * p.out.row_stride, first_row = run.tokens.first_row + first_token;
  float4* buffers =
      reinterpret_cast<float4*>(shared) + 2 * team() * blockDim.y * kWarpSums + threadIdx.x;
  uint32_t buffer = 0;

  float sums[kCount][4] = {};
  const auto take_step = [&](const Step& now, Step& next) {
    const int tile = stream.tile, step = stream.step;
    const bool ends_tile = stream.ends_tile(), finishes = stream.finishes_tile();
    stream.advance();
    if (zero_after(now.pieces[0][0].scales) == 0) stream.load(next);
    multiply_step<kFormat, kExpertsOperands<kFormat, kDtype>>(now, step, tokens, sums);
    if (!ends_tile) return;

    float results[kResults][4];
#pragma unroll
    for (int i = 0; i < 4 * kResults; ++i)
      results[i / 4][i % 4] =
          kResults == kCount ? sums[i / 4][i % 4] : sums[0][i] + sums[kCount - 1][i];
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) sums[i / 4][i % 4] = 0;
    if (blockDim.y > 1) add_team(results, buffers + (buffer ^= blockDim.y * kWarpSums), finishes);
    if (!finishes) return;
    const uint8_t* column = result_column(p, own_row(tile));
    activate_and_store<kDtype>(
        in.projection, now.terms, kSumCorrection<kFormat>, results, [&](int token, bool& present) {
          present = first_token + token < count;
          return const_cast<uint8_t*>(row_address(column, first_row + token, stride));
        });
  };
  Step second;
#pragma unroll 1
  while (stream.has_more()) {
    take_step(first, second);
    if (stream.has_more()) take_step(second, first);
  }
  // Only for racecheck, which sees races across a later __syncthreads if teams have passed
  // different numbers of barriers. A team with one tile fewer than the first thus meets once more.
  if (blockDim.y > 1 && stream.tile - team() < run.end_tile) sync_warps(1 + team(), blockDim.y);
}

// Where the sum kernel can start early, the limit leaves room for it on the SM.
#if __CUDA_ARCH__ >= 900
constexpr int kMostRegisters = 112;
#else
constexpr int kMostRegisters = 128;  // all that 16 warps can have
#endif

template <Format kFormat, Dtype kDtype>
__global__ void __maxnreg__(kMostRegisters) stream_kernel(const __grid_constant__ Parameters in) {
  extern __shared__ __align__(16) uint8_t shared[];  // the teams' sums, and then the tokens
  if (in.projection.is_first()) wait_for_previous_kernel();
  let_next_kernel_start();
  Runs runs(in);
#pragma unroll 1
  for (Run run; runs.take(run);) {
    WeightStream<kFormat> stream(in, run);
    Step first;
    stream.load(first);
    wait_for_previous_kernel();
    __syncthreads();
    gather_tokens<kFormat, kDtype>(in, run.tokens, shared + in.partial_sums_bytes);
    __syncthreads();
    if (kExpertsParts<kFormat, kDtype> == 1 && run.tokens.rows <= 8) {
      multiply_run<kFormat, kDtype, kExpertsParts<kFormat, kDtype>>(in, run, stream, first, shared);
    } else {
      multiply_run<kFormat, kDtype, 2>(in, run, stream, first, shared);
    }
  }
  wait_for_previous_kernel();  // even with no work, since the next kernel waits only for this one
}

}  // namespace

void launch_experts_stream(const Projection& projection, int k_split, const Queue& queue) {
  const Product& p = projection.p;
  const int teams = kStreamWarps / k_split;
  const int64_t next_tile = p.stored_row(teams * kStreamRows);
  const Parameters in = {Divisor(p.n / kStreamRows),
                         Divisor(ceil_div(p.k, kStreamStepK)),
                         uint32_t(stream_token_bytes(p.k)),
                         uint32_t(k_split > 1 ? 2 * kStreamWarps * kWarpSums * sizeof(float4) : 0),
                         uint32_t(next_tile * p.w.row_stride),
                         uint32_t(next_tile * p.w.scales.row_stride),
                         projection};
  const int columns = projection.routing.tile_tokens * x_parts(p);
  const Grid grid = {dim3(queue.card.sm_count), dim3(kWarpSize, k_split, teams),
                     in.partial_sums_bytes + columns * in.token_bytes};
  with_experts_types(p, [&](auto format, auto dtype) {
    launch<stream_kernel<format(), dtype()>>(queue, grid, in);
  });
}

}  // namespace fp4::cuda
