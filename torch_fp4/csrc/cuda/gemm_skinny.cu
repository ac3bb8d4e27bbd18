// Up to 16 bfloat16 tokens at a time, on sm_80 and later. Memory bandwidth is the limit.
//
// Memory is fastest when whole rows are read in order. So there is one block to a multiprocessor,
// which keeps all of its tokens in shared memory and owns a run of weight rows. Its warps form
// teams. A team takes 16 rows at a time, and its warps take turns along k, 128 at a time.
#include "cuda/common/decode.cuh"
#include "cuda/common/divisor.cuh"
#include "cuda/common/epilogue.cuh"
#include "cuda/kernels.cuh"

namespace fp4::cuda {
namespace {

constexpr int kThreads = kSkinnyWarps * kWarpSize;
constexpr int kStepBytes = 2 * kMmaWarpK;  // of a token

// Distances in the codes and in the scales, in bytes.
struct Distance {
  int64_t codes, scales;
};

struct Parameters {
  Product p;
  Divisor row_tiles, blocks, k_split;
  int steps;         // that a warp takes for each tile of rows
  int token_pitch;   // in shared memory
  int tokens_log2;   // of a tile
  int prefetched;    // steps
  Distance next_row, next_step, next_tile;
};

// A lane's way through the weight: along k, and then on to its team's next rows.
template <Format kFormat>
class Cursor {
 public:
  FP4_DEVICE Cursor(const Parameters& in, int slice, int row, int end_row, int first_k)
      : in_(in), rows_left_(end_row - row), k_left_(in.p.k - first_k) {
    const Operand& w = in.p.w;
    const int stored = in.p.stored_row(row);
    codes_ = w.data + slice * w.slice_stride + stored * w.row_stride + first_k / 2;
    scales_ = w.scales.data + slice * w.scales.slice_stride + stored * w.scales.row_stride +
              first_k / block_size(kFormat);
  }

  // This row and the next. What lies past the end reads as zeros.
  FP4_DEVICE void load_pair(PackedPiece (&rows)[2]) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const bool present = k_left_ > 0 && row < rows_left_;
      const uint4 v = present ? load_once(codes_ + row * in_.next_row.codes) : uint4{};
      rows[row] = {{v.x, v.y, v.z, v.w}, 0};
      load_if<kScalesPerPiece<kFormat>>(present, scales_ + row * in_.next_row.scales, rows[row].scales);
    }
  }

  FP4_DEVICE void prefetch() const {
    const bool present = k_left_ > 0 && rows_left_ > 0;
    prefetch_to_l2_if(present, codes_), prefetch_to_l2_if(present, scales_);
  }

  FP4_DEVICE void advance() {
    const int stride = blockDim.y * kMmaWarpK;
    if (++step_ < in_.steps) {
      codes_ += in_.next_step.codes, scales_ += in_.next_step.scales, k_left_ -= stride;
    } else {
      codes_ += in_.next_tile.codes, scales_ += in_.next_tile.scales;
      k_left_ += (step_ - 1) * stride, rows_left_ -= 16 * blockDim.z, step_ = 0;
    }
  }

 private:
  const Parameters& in_;
  const uint8_t *codes_, *scales_;
  int rows_left_, k_left_, step_ = 0;
};

// Copies tokens in decode_word's order. Within a step, word w of piece t goes to chunk 4w + t.
FP4_DEVICE void stage_tokens(const Parameters& in, int slice, int first_token, int tokens, uint8_t* staged) {
  constexpr int kInFlight = 8;
  const Product& p = in.p;
  const int chunk = threadIdx.x % 16, element = chunk % 4 * kPiece + chunk / 4 * 8;
  // Half a warp copies a step. The tokens, padded to a power of two, are the low bits of its number.
  const int bits = 32 - __clz(tokens - 1), half_warp = thread_in_block() / 16;
  const int token = half_warp & ((1 << bits) - 1), stride = (kThreads / 16 >> bits) * kMmaWarpK;
  if (token >= tokens) return;
  const uint8_t* from = p.x.data + slice * p.x.slice_stride + (first_token + token) * p.x.row_stride + 2 * element;
  uint8_t* to = staged + token * in.token_pitch + 16 * chunk;
#pragma unroll 1
  for (int first = (half_warp >> bits) * kMmaWarpK; first < int(p.k); first += kInFlight * stride) {
    uint4 v[kInFlight];
#pragma unroll
    for (int i = 0, k = first; i < kInFlight; ++i, k += stride)
      v[i] = k + element < int(p.k) ? load_once(from + 2 * k) : uint4{};
#pragma unroll
    for (int i = 0, k = first; i < kInFlight; ++i, k += stride) {
      if (k >= int(p.k)) break;
      *reinterpret_cast<uint4*>(to + 2 * k) = {
          permute_bytes(v[i].x, v[i].z, 0x5410), permute_bytes(v[i].x, v[i].z, 0x7632),
          permute_bytes(v[i].y, v[i].w, 0x5410), permute_bytes(v[i].y, v[i].w, 0x7632)};
    }
  }
}

// Some rows of one slice, times one tile of tokens.
struct Run {
  Group group;
  int first_token, first_row, end_row;
};

template <Format kFormat, int kTokenTiles>
FP4_DEVICE void multiply_run(const Parameters& in, const Run& run, int tokens, uint8_t* shared) {
  const Product& p = in.p;
  const int quad = threadIdx.x / 4, member = threadIdx.x % 4, warp = warp_uniform(threadIdx.y),
            warps = blockDim.y, team = warp_uniform(threadIdx.z);
  const int slice = run.group.slice, first_row = run.first_row + 16 * team;

  // Prefetches have neighbouring lanes on neighbouring sectors of one row.
  uint32_t prefetch_row = (warp * kWarpSize + threadIdx.x) / 2;
  const int sector = 2 * in.k_split.peel(prefetch_row) + threadIdx.x % 2;
  Cursor<kFormat> ahead(in, slice, first_row + prefetch_row, run.end_row, 64 * sector);
#pragma unroll 1
  for (int i = 0; i < in.prefetched; ++i) ahead.prefetch(), ahead.advance();
  wait_for_previous_kernel();

  uint8_t* staged = shared + kSkinnySumBytes;
  stage_tokens(in, slice, run.first_token, tokens, staged);
  Cursor<kFormat> cursor(in, slice, first_row + 2 * quad, run.end_row, warp * kMmaWarpK + member * kPiece);
  PackedPiece next[2];
  cursor.load_pair(next);
  __syncthreads();
  let_next_kernel_start();

  // Tokens past the end repeat the last one; their sums are dropped.
  const uint8_t* own_tokens[kTokenTiles];
#pragma unroll
  for (int j = 0; j < kTokenTiles; ++j)
    own_tokens[j] = staged + min(8 * j + quad, tokens - 1) * in.token_pitch + 16 * member;

  int turn = 0;
#pragma unroll 1
  for (int row = first_row; row < run.end_row; row += 16 * blockDim.z, turn ^= 1) {
    float sums[kTokenTiles][4] = {};
#pragma unroll 1
    for (int step = 0, k = warp * kMmaWarpK; step < in.steps; ++step, k += warps * kMmaWarpK) {
      const PackedPiece w[2] = {next[0], next[1]};
      cursor.advance(), cursor.load_pair(next);
      ahead.prefetch(), ahead.advance();
      if (k >= int(p.k)) continue;
      Pair x[kTokenTiles][kPiece / 2];
#pragma unroll
      for (int i = 0; i < 4 * kTokenTiles; ++i) {
        const uint4 v = *reinterpret_cast<const uint4*>(own_tokens[i / 4] + 2 * k + i % 4 * 64);
        Pair* pairs = x[i / 4] + i % 4 * 4;
        pairs[0] = v.x, pairs[1] = v.y, pairs[2] = v.z, pairs[3] = v.w;
      }
      multiply_piece<kFormat>(w, x, sums);
    }

    // Two buffers take turns, so one barrier is enough. So do the warps that add up.
    float4* terms = reinterpret_cast<float4*>(shared) + ((turn * kSkinnyWarps + team * warps) * 2) * kWarpSize + threadIdx.x;
#pragma unroll
    for (int j = 0; j < kTokenTiles; ++j)
      terms[(2 * warp + j) * kWarpSize] = {sums[j][0], sums[j][1], sums[j][2], sums[j][3]};
    const uint32_t j = warps - 1 - warp - 2 * turn;
    const auto meet = [&] { asm volatile("bar.sync %0, %1;" ::"r"(team + 1), "r"(warps * kWarpSize) : "memory"); };
    if (j >= kTokenTiles) {
      meet();
      continue;
    }
    const FragmentStore store(p, run.group, row + 2 * quad, kSumCorrection<kFormat>);
    meet();
    float total[1][4] = {};
#pragma unroll 4
    for (int other = 0; other < warps; ++other) {
      const float4 v = terms[(2 * other + j) * kWarpSize];
      total[0][0] += v.x, total[0][1] += v.y, total[0][2] += v.z, total[0][3] += v.w;
    }
    store(run.first_token + 8 * j + 2 * member, total);
  }
}

// The tiles of rows of all tiles of tokens stand in one line, of which each block takes its share.
template <Format kFormat, bool kGrouped>
__global__ void __launch_bounds__(kThreads, 1) skinny_kernel(const __grid_constant__ Parameters in) {
  extern __shared__ __align__(128) uint8_t shared[];
  const Product& p = in.p;
  uint32_t columns = p.slices;
  if constexpr (kGrouped) {
    wait_for_previous_kernel();
    TokenTiles all(p, in.tokens_log2);
    columns = all.count();
    all.zero_rest(blockIdx.x * kThreads + thread_in_block(), gridDim.x * kThreads);
  }
  uint32_t share = columns * in.row_tiles.value;
  const uint32_t longer = in.blocks.peel(share);
  uint32_t column = blockIdx.x * share + min(blockIdx.x, longer);
  int left = share + (blockIdx.x < longer), tile = in.row_tiles.peel(column);

  TokenTiles token_tiles(p, in.tokens_log2);
  for (; left > 0; left -= in.row_tiles.value - tile, tile = 0, ++column) {
    Run run = {whole_slice(p, column), 0, 16 * tile, min(16 * (tile + left), int(p.n))};
    if constexpr (kGrouped) token_tiles.find(column, run.group, run.first_token);
    const int tokens = min(int(run.group.end) - run.first_token, 1 << in.tokens_log2);
    if (tokens <= 8) {
      multiply_run<kFormat, 1>(in, run, tokens, shared);
    } else {
      multiply_run<kFormat, 2>(in, run, tokens, shared);
    }
    if (left > in.row_tiles.value - tile) __syncthreads();
  }
}

}  // namespace

void launch_skinny(const Product& p, const Plan& plan, const Queue& queue) {
  const int teams = kSkinnyWarps / plan.k_split, stride = plan.k_split * kMmaWarpK, steps = ceil_div(p.k, stride);
  const auto distance = [&](int rows, int k) {
    const int64_t stored = p.stored_row(rows);
    return Distance{stored * p.w.row_stride + k / 2, stored * p.w.scales.row_stride + k / block_size(p.format)};
  };
  const Parameters in = {p, Divisor(ceil_div(p.n, 16)), Divisor(plan.blocks), Divisor(plan.k_split), steps,
                         int(skinny_token_pitch(p)), log2_of(plan.tile.tokens), g_knob[0] ? g_knob[0] : 3,
                         distance(1, 0), distance(0, stride), distance(16 * teams, -(steps - 1) * stride)};
  const Grid grid = {dim3(plan.blocks), dim3(kWarpSize, plan.k_split, teams), size_t(skinny_shared_bytes(p, plan.tile))};
  with_format(p.format, [&](auto format) {
    with_constant<false, true>(p.grouped, [&](auto grouped) {
      launch<skinny_kernel<decltype(format)::value, grouped()>>(queue, grid, in);
    });
  });
}

}  // namespace fp4::cuda
