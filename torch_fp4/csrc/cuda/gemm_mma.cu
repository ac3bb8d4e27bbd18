// Any product, in any layout, on sm_80 and later; meant for few tokens and for small problems,
// where latency is the limit.
//
// A block owns a tile of weight rows by tokens, and its warps take turns along k, 128 at a time.
// Weights and activations go straight from memory to the registers of the lane that multiplies
// them: lane 4g + t takes piece t of two rows and of token g. So each activation is converted or
// quantised once per block, nothing is staged, and the warps meet only to add up, in a fixed order.
#include "cuda/common/activations.cuh"
#include "cuda/common/epilogue.cuh"
#include "cuda/kernels.cuh"

namespace fp4::cuda {
namespace {

template <int kRowTiles, int kTokenTiles>
constexpr int kMaxThreads = mma_max_warps({16 * kRowTiles, 8 * kTokenTiles}) * kWarpSize;

template <Format kFormat, Source kSource, int kRowTiles, int kTokenTiles>
__global__ void __launch_bounds__(kMaxThreads<kRowTiles, kTokenTiles>)
    mma_kernel(const __grid_constant__ Product p, int parts, int64_t row_tiles, int64_t token_tiles, Knobs kn) {
  extern __shared__ float4 partial_sums[];  // [warp][row tile][token tile][lane]
  const int quad = threadIdx.x / 4, member = threadIdx.x % 4;
  const uint32_t warp = threadIdx.y, warps = blockDim.y;
  const int k_step = warps * kMmaWarpK, own_k = warp * kMmaWarpK + member * kPiece;

  const int64_t tiles = p.slices * row_tiles * token_tiles;
  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int64_t slice = tile / token_tiles / row_tiles;
    const int64_t first_row = (tile / token_tiles - slice * row_tiles) * 16 * kRowTiles + 2 * quad;
    const int64_t first_token = tile % token_tiles * 8 * kTokenTiles;

    // Rows and tokens past the end repeat the last one; their sums are dropped.
    PackedRow rows[2 * kRowTiles];
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i)
      rows[i] = PackedRow(p.w, slice, min(first_row + i / 2 * 16 + i % 2, p.n - 1));
    const PieceOffsets<kFormat> first(p.w, own_k, p.k);
    PackedPiece w[kRowTiles][2];
    const auto load_weights = [&](const PieceOffsets<kFormat>& at) {
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; ++i) w[i / 2][i % 2] = load_packed_piece(rows[i], at);
    };
    int64_t tokens[kTokenTiles];
    const uint8_t* first_x[kTokenTiles];
#pragma unroll
    for (int j = 0; j < kTokenTiles; ++j) {
      tokens[j] = min(first_token + 8 * j + quad, p.m - 1);
      first_x[j] = materialize(p.x.data + slice * p.x.slice_stride + tokens[j] * p.x.row_stride + own_k * bits_per_element(p.x.dtype) / 8);
    }
#pragma unroll
    for (const PackedRow& row : rows) {
      prefetch_to_l2_if(first.halves, row.codes + first.codes);
      prefetch_to_l2_if(first.halves, row.scales + first.scales);
    }
    if (kn.v[2] == 0) let_next_kernel_start();
    wait_for_previous_kernel();
    if (kn.v[2] == 1) let_next_kernel_start();

    if (first.halves && kn.v[0]) {
#pragma unroll
      for (const uint8_t* x : first_x) asm volatile("prefetch.global.L1 [%0]; prefetch.global.L1 [%0+32];" ::"l"(x));
    }
    load_weights(first);
    // Each warp finishes a share of one row tile.
    const FragmentStore store(p, slice, first_row + warp % kRowTiles * 16, kSumCorrection<kFormat>);

    float sums[kRowTiles][kTokenTiles][4] = {};
    for (int64_t k = own_k;;) {
#pragma unroll 1
      for (int part = 0; part < (kSource == Source::wide ? parts : 1); ++part) {
        Pair x[kTokenTiles][kPiece / 2];
#pragma unroll
        for (int j = 0; j < kTokenTiles; ++j)
          load_activations<kFormat, kSource>(p, slice, tokens[j], k, part, x[j]);
#pragma unroll
        for (int i = 0; i < kRowTiles; ++i)
          multiply_piece<kFormat>(w[i], x, sums[i]);
      }
      if ((k += k_step) - member * kPiece >= p.k) break;
      load_weights(PieceOffsets<kFormat>(p.w, k, p.k));
    }
    if (kn.v[2] == 2) let_next_kernel_start();

    constexpr int kFragments = kRowTiles * kTokenTiles;
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      const float(&own)[4] = sums[f / kTokenTiles][f % kTokenTiles];
      partial_sums[(warp * kFragments + f) * kWarpSize + threadIdx.x] = {own[0], own[1], own[2], own[3]};
    }
    __syncthreads();
#pragma unroll 1
    for (int j = warp / kRowTiles; j < kTokenTiles; j += warps / kRowTiles) {
      const int f = warp % kRowTiles * kTokenTiles + j;
      float total[1][4] = {};
#pragma unroll 4
      for (int other = 0; other < warps; ++other) {
        const float4 v = partial_sums[(other * kFragments + f) * kWarpSize + threadIdx.x];
        total[0][0] += v.x, total[0][1] += v.y, total[0][2] += v.z, total[0][3] += v.w;
      }
      store(first_token + 8 * j + 2 * member, total);
    }
    if (tile + gridDim.x < tiles) __syncthreads();
  }
}

}  // namespace

void launch_mma(const Product& p, const Plan& plan, const Queue& queue) {
  const Grid grid = {dim3(std::min(plan.blocks, kMaxBlocks)), dim3(kWarpSize, plan.k_split),
                     sizeof(float) * plan.tile.rows * plan.tile.tokens * plan.k_split};
  with_format_and_source(p, [&](auto format, auto source) {
    with_tile<kMmaTiles>(plan.tile, [&](auto rows, auto tokens) {
      launch<mma_kernel<decltype(format)::value, decltype(source)::value, rows() / 16, tokens() / 8>>(
          queue, grid, p, bfloat16_parts(p), ceil_div(p.n, rows()), ceil_div(p.m, tokens()), knobs());
    });
  });
}

}  // namespace fp4::cuda
