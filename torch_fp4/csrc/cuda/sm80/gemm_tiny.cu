// A GEMM with no main loop, for small problems on sm_80 and later.
//
// Shapes: few tokens and k up to 2048. x is used as it is, or rounded from bfloat16 to MXFP4.
// Layout: lane 4g + t loads piece t (32 consecutive elements) of two weight rows straight into
//   registers. x passes through shared memory, so that it is read in whole cache lines and rounded
//   only once for the tile.
// Work split: a block owns a tile. Each warp takes 16 of its rows and one stretch, which is 128 of
//   k. The warps that share a stretch load its tokens together.
// Limit: latency. So a thread computes its addresses while it waits for the previous kernel, and
//   then issues all its loads at once.
#include <cstddef>

#include "cuda/common/activations.cuh"
#include "cuda/common/epilogue.cuh"
#include "cuda/kernels.cuh"

namespace fp4::cuda {
namespace {

struct Parameters {
  Product p;
  int64_t next_codes, next_scales;  // from an even row to its neighbour
};

FP4_DEVICE uint32_t row_warp() { return threadIdx.y; }
FP4_DEVICE uint32_t stretch() { return threadIdx.z; }

// The first of the two neighbouring rows of the tile that a lane multiplies.
FP4_DEVICE uint32_t own_row() { return 16 * row_warp() + threadIdx.x / 4 * 2; }

// A lane's piece of its two rows. Past the last row it repeats an earlier row, whose sums are
// dropped. Past the end of k it repeats the last piece, which is multiplied by zeros in x.
template <Format kFormat>
class WeightPieces {
 public:
  FP4_DEVICE WeightPieces(const Parameters& in, uint32_t first_row) {
    const Product& p = in.p;
    const uint32_t n = p.n, k = p.k, row = min(first_row + own_row(), (n - 1) & ~1);
    const uint32_t first_k = min(stretch() * kMmaWarpK + threadIdx.x % 4 * kPiece, k - kPiece);
    const PieceOffsets<kFormat> at(p.w, first_k, k);
    first_ = PackedRow(p.w, blockIdx.z, p.stored_row(row)).plus(at.codes, at.scales);
    second_ = row + 1 < n ? first_.plus(in.next_codes, in.next_scales) : first_;
  }

  // A second request for a line costs time, and a line of codes spans two stretches.
  FP4_DEVICE void prefetch() const {
    const PackedRow row = threadIdx.x & 1 ? second_ : first_;
    prefetch_to_l2_if(stretch() % 2 == 0 && blockIdx.y == 0,
                      threadIdx.x & 2 ? row.scales : row.codes);
  }

  FP4_DEVICE PackedPiece load_row(int i) const {
    const PackedRow row = i ? second_ : first_;
    const uint4 v = load_once(row.codes);
    return {{v.x, v.y, v.z, v.w}, load<ScaleBytes<kFormat>>(row.scales)};
  }

 private:
  PackedRow first_, second_;
};

// Each lane of a quad has eight elements of a piece.
template <Source kSource>
FP4_DEVICE uint4 convert_eight(uint4 x) {
  if constexpr (kSource == Source::rounded) {
    Pair largest = largest_pair<4>(&x.x);
#pragma unroll
    for (int lanes = 1; lanes < 4; lanes *= 2)
      largest = larger_magnitudes(largest, __shfl_xor_sync(kAllLanes, largest, lanes));
    const Mxfp4Rounder round(largest);
    x = {round(x.x), round(x.y), round(x.z), round(x.w)};
  }
  return to_word_order(x);
}

// Shared memory has one of these for each stretch. Both arrays are swizzled against bank conflicts.
template <int kRows, int kTokens>
struct Stretch {
  uint4 x[kTokens / 8][kPiece / 8][kWarpSize];  // a lane's piece of each token, word by word
  float2 sums[kTokens / 2][kRows];
};

template <int kRows, int kTokens>
class Exchange {
  using Shared = Stretch<kRows, kTokens>;
  static constexpr int kWordBytes = sizeof(Shared::x[0][0]), kSumsOffset = offsetof(Shared, sums);
  static constexpr int kStretchBytes = sizeof(Shared);

 public:
  // The lane brings eight elements of `own_token`, and takes the sums of a row for two tokens.
  FP4_DEVICE Exchange(uint32_t shared, uint32_t own_token, uint32_t row, uint32_t token_pair) {
    const uint32_t own = shared + stretch() * kStretchBytes, member = threadIdx.x % 4;
    const uint32_t taker = own_token % 8 * 4 + threadIdx.x / 4 % 4;
    const auto sums_at = [](uint32_t token_pair, uint32_t row) {
      return kSumsOffset + 8 * (token_pair * kRows + (row ^ token_pair % 4 * 4));
    };
    x_to_ =
        materialize(own + (own_token / 8 * 4 + member) * kWordBytes + 16 * (taker ^ 2 * member));
    x_from_ = materialize(own + 16 * threadIdx.x);
    sums_to_ = materialize(own + sums_at(member, own_row()));
    sums_from_ = materialize(shared + sums_at(token_pair, row));
  }

  // For the token `own_token + 2 * i`.
  FP4_DEVICE void put_x(int i, uint4 eight) const { store_shared(x_to_ + 128 * i, eight); }

  FP4_DEVICE void get_x(Pair (&x)[kTokens / 8][kPiece / 2]) const {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      const uint4 v = load_shared((x_from_ ^ i % 4 * 32) + i * kWordBytes);
      Pair* pairs = x[i / 4] + i % 4 * 4;
      pairs[0] = v.x, pairs[1] = v.y, pairs[2] = v.z, pairs[3] = v.w;
    }
  }

  FP4_DEVICE void put_sums(const float (&sums)[kTokens / 8][4]) const {
#pragma unroll
    for (int j = 0; j < kTokens / 8; ++j) store_shared(sums_to_ + 32 * kRows * j, sums[j]);
  }

  // Over all stretches, in a fixed order.
  FP4_DEVICE float2 total() const {
    float2 total = {};
    uint32_t next = 0;
#pragma unroll 1
    do {
#pragma unroll
      for (int i = 0; i < kTinyStretchStep; ++i, ++next) {
        const float2 v = load_shared_floats(sums_from_ + next * kStretchBytes);
        total.x += v.x, total.y += v.y;
      }
    } while (next < blockDim.z);
    return total;
  }

 private:
  uint32_t x_to_, x_from_, sums_to_, sums_from_;
};

// With 64 registers a thread, a block can start while a whole block of the previous kernel is still
// resident.
template <Format kFormat, Source kSource, int kRows, int kTokens>
__global__ void __launch_bounds__(kTinyMaxWarps* kWarpSize, 2)
    tiny_kernel(const __grid_constant__ Parameters in) {
  extern __shared__ __align__(128) uint8_t shared[];
  const Product& p = in.p;
  const uint32_t m = p.m, slice = blockIdx.z;
  const uint32_t first_row = blockIdx.x * kRows, first_token = blockIdx.y * kTokens;
  const WeightPieces<kFormat> pieces(in, first_row);
  pieces.prefetch();

  // One load by a warp covers a stretch of two tokens. Tokens past the end repeat the last one.
  constexpr int kLoads = kTokens / 2 / (kRows / 16);
  const uint32_t own_token = 2 * kLoads * row_warp() + threadIdx.x / 16;
  const uint32_t own_k = stretch() * kMmaWarpK + threadIdx.x % 16 * 8;
  const uint8_t* own_x = p.x.data + slice * p.x.slice_stride + 2 * own_k;
  wait_for_previous_kernel();

  uint4 eights[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) {
    const uint32_t token = min(first_token + own_token + 2 * i, m - 1);
    eights[i] = own_k < uint32_t(p.k) ? load<uint4>(own_x + token * p.x.row_stride) : uint4{};
  }
  const PackedPiece w[2] = {pieces.load_row(0), pieces.load_row(1)};
  let_next_kernel_start();

  // A thread finishes one row for up to two tokens.
  const uint32_t row = thread_in_block() % kRows, token_pair = thread_in_block() / kRows;
  const int results =
      materialize(first_row + row < p.n ? min(m - first_token, kTokens) - 2 * token_pair : 0);
  const uint32_t column = (first_row + row) >> bool(p.gate);
  void* out = materialize(address_of(p.out, slice, first_token + 2 * token_pair, column));
  const Exchange<kRows, kTokens> exchange(__cvta_generic_to_shared(shared), own_token, row,
                                          token_pair);
  const RowTerms terms(p, slice, first_row + row);

#pragma unroll
  for (int i = 0; i < kLoads; ++i) exchange.put_x(i, convert_eight<kSource>(eights[i]));
  __syncthreads();
  Pair x[kTokens / 8][kPiece / 2];
  exchange.get_x(x);
  float sums[kTokens / 8][4] = {};
  multiply_piece<kFormat, operand_type(kSource)>(w, x, sums);
  exchange.put_sums(sums);
  const Finisher finish = terms.finisher(p, kSumCorrection<kFormat>);
  __syncthreads();

  if (results <= 0) return;
  const float2 total = exchange.total();
  float first = finish(total.x, 1), second = finish(total.y, 1);
  if (p.gate) {
    first = apply_gate_across_lanes(p.gate, first),
    second = apply_gate_across_lanes(p.gate, second);
    if (row % 2) return;
  } else if (p.residual.data) {
    const int64_t index = p.out.index(0, first_token + 2 * token_pair, column);
    const LoadedFloat residuals[2] = {load_residual(p, index, true),
                                      load_residual(p, index + p.out.row_stride, results > 1)};
    first += residuals[0].value(p.residual.dtype), second += residuals[1].value(p.residual.dtype);
  }
  store_float(out, p.out.dtype, 0, first);
  if (results > 1) store_float(out, p.out.dtype, p.out.row_stride, second);
}

}  // namespace

void launch_tiny(const Product& p, const Plan& plan, const Queue& queue) {
  const Parameters in = {
      p, code_row_offset(p.w.layout, p.stored_row(1), p.w.row_stride),
      scale_row_offset(p.w.scales.layout, p.stored_row(1), p.w.scales.row_stride)};
  with_format_and_source(p, [&](auto format, auto source) {
    constexpr Format kFormat = decltype(format)::value;
    constexpr Source kSource = decltype(source)::value;
    if constexpr (tiny_takes(kSource)) {
      with_tile<kTinyTiles>(plan.tile, [&](auto rows, auto tokens) {
        const Grid grid = {dim3(ceil_div(p.n, rows()), ceil_div(p.m, tokens()), p.slices),
                           dim3(kWarpSize, rows() / 16, plan.k_split),
                           sizeof(Stretch<rows(), tokens()>) * plan.k_split};
        launch<tiny_kernel<kFormat, kSource, rows(), tokens()>>(queue, grid, in);
      });
    }
  });
}

}  // namespace fp4::cuda
