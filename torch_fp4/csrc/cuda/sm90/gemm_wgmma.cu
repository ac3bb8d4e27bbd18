// Hopper's wgmma GEMM for any kind of x. Weights are dequantised to 16 bits in registers.
//
// Shapes: dense or grouped, with k a multiple of 32.
// Layout: a first pass writes x in 16 bits, with k permuted into the order that is cheapest to
//   unpack. Lane t of a quad then takes the whole of piece t (32 consecutive elements) of a
//   pipeline stage, with its own scales, and permutes no bytes. That saves a quarter of the
//   unpacking instructions, and the pass costs about 2 us.
// Work split: see pipeline.cuh.
// Limit: memory bandwidth with few tokens, and the tensor cores from about 64 tokens on.
#include "cuda/common/activations.cuh"
#include "cuda/kernels.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace fp4::cuda {
namespace sm90 {
namespace {

struct WordOrderCodes : OwnPieces {
  // One word of codes supplies two wgmma steps.
  template <Format kFormat, Dtype kType, int kBatch>
  FP4_DEVICE void decode(const PieceScales<kFormat, kType>& scales, int first_step,
                         uint32_t (&a)[kBatch][4]) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int j = 0; j < kBatch; j += 2) {
        const int index = (first_step + j) / 2;
        Pair pairs[4];
        decode_word<kType>(word(row, index), scales.of_word(row, index), pairs);
#pragma unroll
        for (int i = 0; i < 4; ++i) a[j + i / 2][i % 2 * 2 + row] = pairs[i];
      }
    }
  }
};

constexpr int kPassThreads = 64;
constexpr int kStageBytes = 2 * kWgmmaStageK;

// Each quad converts one stage of one token. The parts of eight tokens follow each other. With 32
// registers a thread, a block can start while a block of the previous GEMM is still resident.
template <Format kFormat, Source kSource>
__global__ void __maxnreg__(is_heavy(kSource) ? 64 : 32)
    reorder_kernel(const __grid_constant__ Product p, Divisor stages, Divisor tokens, int parts,
                   uint8_t* out) {
  let_next_kernel_start();
  uint32_t slice = blockIdx.x * (kPassThreads / 4) + threadIdx.x / 4;
  const uint32_t stage = stages.peel(slice), token = tokens.peel(slice);
  const int64_t row =
      (slice * round_up(tokens.value, 8) + token / 8 * 8) * int64_t(parts) + token % 8;
  const int first_k = stage * kWgmmaStageK + threadIdx.x % 4 * kPiece;
  // If x is not in L2, its loads would queue behind the GEMM's first prefetches.
  prefetch_to_l2_if(slice < slices_of_x(p) && first_k < p.k,
                    p.x.row(slice, token) + first_k / 8 * bits_per_element(p.x.dtype));
  wait_for_previous_kernel();
  if (slice >= slices_of_x(p)) return;
#pragma unroll 1
  for (int part = 0; part < (kSource == Source::wide ? parts : 1); ++part) {
    Pair pairs[kPiece / 2];
    load_activations<kFormat, kSource>(p, slice, token, first_k, part, pairs);
    store_interleaved<kPassThreads>(pairs,
                                    out + ((row + 8 * part) * stages.value + stage) * kStageBytes);
  }
}

TokenRows reorder_x(const Product& p, Scratch& scratch, const Queue& queue) {
  const int64_t stages = ceil_div(p.k, kWgmmaStageK), bytes = stages * kStageBytes;
  const int parts = wgmma_parts(p, Kernel::wgmma);
  const int64_t slice_bytes = round_up(p.m, 8) * parts * bytes;
  auto* data = static_cast<uint8_t*>(scratch.allocate(slices_of_x(p) * slice_bytes));
  const Grid grid = {dim3(ceil_div(4 * slices_of_x(p) * p.m * stages, kPassThreads)), kPassThreads};
  if (p.norm) {
    launch_norm(p, {data, bytes, true}, queue);
  } else {
    with_format_and_source(p, [&](auto format, auto source) {
      launch<reorder_kernel<format(), source()>>(queue, grid, p, Divisor(stages), Divisor(p.m),
                                                 parts, data);
    });
  }
  return {{data, Dtype::bfloat16, CodeLayout::row, slice_bytes, bytes},
          wgmma_token_rows(p, Kernel::wgmma),
          bytes,
          parts};
}

}  // namespace
}  // namespace sm90

void launch_wgmma(const Product& p, const Plan& plan, Scratch& scratch, const Queue& queue) {
  using namespace sm90;
  launch_16_bit<Kernel::wgmma, kWgmmaTiles, kWgmmaGroupedTiles, WordOrderCodes>(
      p, reorder_x(p, scratch, queue), plan, queue);
}

}  // namespace fp4::cuda
