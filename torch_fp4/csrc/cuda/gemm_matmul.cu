// The route through torch's matmul, for many tokens where no kernel of ours keeps up with it.
//
// Shapes: any dense product, except NVFP4 with float16 x.
// Layout: a slab of weight rows is expanded into scratch memory, exactly and without its global
//   scales. torch writes float32 sums, and finish.cu runs the epilogue on them. The bfloat16 parts
//   of wider x are multiplied in turn.
// Work split: slabs of rows, and within each, chunks of tokens. They bound the scratch memory
//   of the weights and of the sums.
// Limit: the tensor cores. The two passes add the time to move 2.5 bytes for each weight and 6 for
//   each result.
#include "cuda/common/activations.cuh"
#include "cuda/common/epilogue.cuh"
#include "cuda/kernels.cuh"

namespace fp4::cuda {
namespace {

constexpr int kThreads = 128, kWordsInFlight = 4;

// The rows are in the kernels' order, with a gate next to its up. Past n they repeat the last.
template <Format kFormat>
__global__ void __launch_bounds__(kThreads)
    expand_kernel(const __grid_constant__ Product p, Corner corner, uint4* slab) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const uint32_t words = p.k / 8, first = blockIdx.y * kThreads * kWordsInFlight + threadIdx.x;
  const PackedRow row(p.w, corner.slice, p.stored_row(min(corner.row + blockIdx.x, p.n - 1)));
  uint32_t codes[kWordsInFlight], scales[kWordsInFlight];
#pragma unroll
  for (int i = 0; i < kWordsInFlight; ++i) {
    const PieceOffsets<kFormat> at(p.w, 8 * min(first + i * kThreads, words - 1), p.k);
    codes[i] = load<uint32_t>(row.codes + at.codes);
    scales[i] = load<uint8_t>(row.scales + at.scales);
  }
#pragma unroll
  for (int i = 0; i < kWordsInFlight; ++i) {
    Pair pairs[4];
    decode_word(codes[i], broadcast_half(decode_scales<kFormat>(scales[i]), 0), pairs);
    const Pair correction =
        round_two<Dtype::bfloat16>(kSumCorrection<kFormat>, kSumCorrection<kFormat>);
#pragma unroll
    for (Pair& pair : pairs) pair = multiply_pairs(pair, correction);
    if (first + i * kThreads < words)
      slab[int64_t(blockIdx.x) * words + first + i * kThreads] = to_memory_order(pairs);
  }
}

void expand(const Product& p, const Corner& corner, int64_t rows, void* slab, const Queue& queue) {
  const Grid grid = {dim3(rows, ceil_div(p.k, 8 * kThreads * kWordsInFlight)), kThreads};
  with_format(p.format, [&](auto format) {
    launch<expand_kernel<format()>>(queue, grid, p, corner, static_cast<uint4*>(slab));
  });
}

}  // namespace

void launch_matmul(const Product& given, const Plan& plan, Scratch& scratch, Matmul& matmul,
                   const Queue& queue) {
  const Product p = plan.x_pass ? widen_x(given, scratch, queue) : given;
  PartialSums sums = {nullptr, x_parts(given), 1, plan.tile.tokens, plan.tile.rows};
  sums.data = static_cast<float*>(scratch.allocate(sums.bytes()));
  void* slab = scratch.allocate(2 * plan.tile.rows * p.k);
  for (Corner at; at.slice < p.slices; ++at.slice) {
    for (at.row = 0; at.row < p.n; at.row += plan.tile.rows) {
      sums.row_length = std::min<int64_t>(round_up(p.n - at.row, kSlabRowStep), plan.tile.rows);
      expand(p, at, sums.row_length, slab, queue);
      for (at.token = 0; at.token < p.m; at.token += plan.tile.tokens) {
        sums.tokens = std::min<int64_t>(p.m - at.token, plan.tile.tokens);
        for (int part = 0; part < sums.terms; ++part) {
          Operand x = p.x;
          x.data = p.x.row(part * p.slices + at.slice, at.token);
          matmul.multiply(x, slab, sums.at(part, 0, 0), sums.tokens, sums.row_length, p.k);
        }
        launch_finish(p, sums, at, queue);
      }
    }
  }
}

}  // namespace fp4::cuda
