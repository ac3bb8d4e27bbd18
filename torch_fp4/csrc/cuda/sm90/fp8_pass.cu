// Prepares both operands for the FP8 tensor cores, in one launch.
//
// Shapes: any product with k a multiple of 32.
// Layout: x is written as FP8 under a factor for each token. In step j of a pipeline stage, lane t
//   of a quad multiplies word j of piece t: its first four codes with bytes 4t on of the step's 32,
//   and its last four with bytes 16 + 4t on. So chunk i of a stage's 16-byte chunks gets the i-th
//   four elements of each piece. The weight stays as it is. The pass only finds each row's top
//   (fp8_tables.cuh), and its factor.
// Work split: a block takes one token, or a short one for each warp, or some rows of the weight.
// Limit: memory bandwidth.
#include "cuda/sm90/fp8_pass/e4m3_tokens.cuh"
#include "cuda/sm90/fp8_pass/mxfp4_tokens.cuh"
#include "cuda/sm90/fp8_pass/weight_tops.cuh"

namespace fp4::cuda::sm90 {
namespace {

using namespace fp8_pass;

template <class Body>
FP4_DEVICE void with_token(const Parameters& in, Body body) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (blockIdx.x < in.weight_blocks) return find_tops(in);
  if (const TokenPlace place(in); place.to >= 0) body(place);
}

template <Dtype kDtype, bool kNormed>
__global__ void __launch_bounds__(kMostThreads, kDtype == Dtype::float32 ? 1
                                                : kNormed                ? 2
                                                                         : 3)
    e4m3_kernel(const __grid_constant__ Parameters in) {
  with_token(in, [&](const TokenPlace& place) { narrow_token<kDtype, kNormed>(in, place); });
}

template <Dtype kDtype, bool kRounded>
__global__ void __launch_bounds__(kMxfp4Threads, kRounded || kDtype == Dtype::e2m1 ? 12 : 8)
    e5m2_kernel(const __grid_constant__ Parameters in) {
  with_token(in, [&](const TokenPlace& place) { widen_mxfp4_token<kDtype, kRounded>(in, place); });
}

void launch_pass(const Parameters& in, const Grid& grid, const Queue& queue) {
  using enum Dtype;
  const Product& p = in.p;
  if (source_of(p) == Source::rounded) {
    launch<e5m2_kernel<bfloat16, true>>(queue, grid, in);
  } else if (has_fp4_x(p)) {
    with_constant<bfloat16, float16, float32, e2m1>(
        p.x.dtype, [&](auto dtype) { launch<e5m2_kernel<dtype(), false>>(queue, grid, in); });
  } else if (p.norm) {
    launch<e4m3_kernel<bfloat16, true>>(queue, grid, in);
  } else {
    with_constant<bfloat16, float16, float32, e4m3>(
        p.x.dtype, [&](auto dtype) { launch<e4m3_kernel<dtype(), false>>(queue, grid, in); });
  }
}

}  // namespace

Fp8Operands launch_fp8_pass(const Product& p, const RowMap& map, void* scratch,
                            const Queue& queue) {
  const int64_t tokens = slices_of_x(p) * p.m, padded_n = round_up(p.n, 2),
                rows = p.slices * padded_n, padded_k = round_up(p.k, kWgmmaStageK),
                row_scales = p.k / block_size(p.format);
  // A thread has two chunks of a token, or about 64 scales of a weight row.
  const int threads = has_fp4_x(p)
                          ? kMxfp4Threads
                          : std::min<int64_t>(round_up(padded_k / 32, kWarpSize), kMostThreads);
  const int tokens_in_block = threads == kWarpSize && !p.norm ? 8 : 1;
  const int64_t scales_per_lane = p.w.scales.layout == ScaleLayout::row ? 64 : 16;
  const int lanes_log2 =
      std::min<int>(std::bit_width(uint64_t(row_scales - 1) / scales_per_lane), log2_of(kWarpSize));
  auto* x = static_cast<uint8_t*>(scratch);
  auto* x_factors = reinterpret_cast<float*>(x + tokens * padded_k);
  float* w_factors = x_factors + tokens;
  const Parameters in = {
      .weight_blocks = uint32_t(ceil_div(rows, tokens_in_block * threads >> lanes_log2)),
      .all_tokens = uint32_t(tokens),
      .lanes_per_row_log2 = uint32_t(lanes_log2),
      .padded_k = uint32_t(padded_k),
      .rows = Divisor(padded_n),
      .tokens = Divisor(p.m),
      .repeats = Divisor(std::max(map.repeats, 1)),
      .map = map,
      .x = x,
      .tops = reinterpret_cast<uint8_t*>(w_factors + rows),
      .x_factors = x_factors,
      .w_factors = w_factors,
      .scales_begin = reinterpret_cast<uintptr_t>(p.w.scales.data),
      .scales_end = reinterpret_cast<uintptr_t>(p.w.scales.row(p.slices - 1, p.n - 1) + row_scales),
      .p = p};
  launch_pass(
      in,
      {dim3(in.weight_blocks + ceil_div(tokens, tokens_in_block)), dim3(threads, tokens_in_block)},
      queue);

  Product ready = p;
  const int64_t slice_tokens = p.grouped ? 0 : p.m;
  ready.x = {x, Dtype::e4m3, CodeLayout::row, slice_tokens * padded_k, padded_k};
  ready.x.global_scale = {x_factors, slice_tokens, 1};
  ready.w.global_scale = {w_factors, padded_n, 1};
  return {ready, in.tops};
}

}  // namespace fp4::cuda::sm90
