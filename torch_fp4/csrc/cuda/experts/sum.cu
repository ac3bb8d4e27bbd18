// The weighted sum of each token's expert outputs, in float32 and in the order of its top-k
// choices.
//
// Shapes: from [tokens * top_k, hidden] to [tokens, hidden].
// Layout: the input rows are sorted by expert, and `row_of_assignment` finds them.
// Work split: a warp takes 256 columns of one token.
// Limit: memory bandwidth, or latency with few tokens.
#include "cuda/common/pieces.cuh"
#include "cuda/experts/kernels.cuh"

namespace fp4::cuda {
namespace {

constexpr int kWarps = 4, kLaneColumns = 8, kInFlight = 8;

struct Parameters {
  Routing routing;
  Divisor warps_per_token;
  int columns;
  const uint8_t* rows;
  FloatView<void> out;
};

// One of a token's choices for each lane, from `first` on.
struct Choices {
  int row = -1;
  float weight = 0;

  FP4_DEVICE Choices(const Routing& routing, int token, int first) {
    if (first + lane() >= routing.top_k.value) return;
    const int own = token * routing.top_k.value + first + lane();
    const Assignments& given = routing.assignments;
    const LoadedFloat loaded(given.weights, given.weight_dtype, own);
    row = load_from_l2(routing.sorted.row_of_assignment + own);
    // An assignment that names no expert may have a NaN for its weight.
    weight = row >= 0 ? loaded.value(given.weight_dtype) : 0;
  }
};

FP4_DEVICE void store_eight(const FloatView<void>& out, int token, int column,
                            const float (&v)[kLaneColumns]) {
  void* at = address_of(out, 0, token, column);
  const auto store_rounded = [&](auto dtype) {
    *static_cast<uint4*>(at) = {round_two<dtype()>(v[0], v[1]), round_two<dtype()>(v[2], v[3]),
                                round_two<dtype()>(v[4], v[5]), round_two<dtype()>(v[6], v[7])};
  };
  if (out.dtype == Dtype::bfloat16) return store_rounded(Constant<Dtype::bfloat16>());
  if (out.dtype == Dtype::float16) return store_rounded(Constant<Dtype::float16>());
  static_cast<float4*>(at)[0] = {v[0], v[1], v[2], v[3]};
  static_cast<float4*>(at)[1] = {v[4], v[5], v[6], v[7]};
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    sum_kernel(const __grid_constant__ Parameters in) {
  let_next_kernel_start();
  const Routing& routing = in.routing;
  uint32_t token = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  const int column = (in.warps_per_token.peel(token) * kWarpSize + lane()) * kLaneColumns;
  if (token * routing.top_k.value >= routing.count) return;
  // The routing was final before the down projection began.
  Choices choices(routing, token, 0);
  wait_for_previous_kernel();

  float sums[kLaneColumns] = {};
#pragma unroll 1
  for (int first = 0; first < routing.top_k.value; first += kInFlight) {
    if (first > 0 && first % kWarpSize == 0) choices = {routing, int(token), first};
    FloatPiece<kDtype, kLaneColumns> values[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int row = __shfl_sync(kAllLanes, choices.row, first + i);
      values[i].set_chunk(0, load_or_zeros(row >= 0 && column < in.columns,
                                           row_address(in.rows + 2 * column, row, 2 * in.columns)));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float weight = __shfl_sync(kAllLanes, choices.weight, first + i);
#pragma unroll
      for (int j = 0; j < kLaneColumns; ++j) sums[j] = fmaf(weight, values[i][j], sums[j]);
    }
  }
  if (column < in.columns) store_eight(in.out, token, column, sums);
}

}  // namespace

void launch_experts_sum(const Projection& down, const FloatView<void>& out, const Queue& queue) {
  const Routing& routing = down.routing;
  const int64_t warps_per_token = ceil_div(down.p.n, kWarpSize * kLaneColumns);
  const int64_t warps = routing.count / routing.top_k.value * warps_per_token;
  const Parameters in = {routing, Divisor(warps_per_token), int(down.p.n),
                         static_cast<const uint8_t*>(down.p.out.data), out};
  with_constant<Dtype::bfloat16, Dtype::float16>(down.p.out.dtype, [&](auto dtype) {
    launch<sum_kernel<dtype()>>(queue, {dim3(ceil_div(warps, kWarps)), kWarps * kWarpSize}, in);
  });
}

}  // namespace fp4::cuda
