// The RMS norm as a pass of its own, for products that cannot apply it themselves. With few tokens
// latency is the limit, so several blocks share a token: each sums all its squares, in the same
// order, and writes a part.
#include "cuda/common/activations.cuh"
#include "cuda/common/norm.cuh"
#include "cuda/kernels.cuh"

namespace fp4::cuda {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kBlockK = 8 * kThreads;
constexpr int kLoadsInFlight = 4;

struct Input {
  const uint8_t* x;
  int64_t row_stride, k;
  Norm norm;
};

// Within each pipeline stage, pair i of piece t is word t of the i-th 16 bytes.
FP4_DEVICE void store_for_wgmma(uint8_t* row, int64_t first_k, uint4 eight) {
  const uint32_t in_stage = uint64_t(first_k) % kWgmmaStageK;
  auto* words = reinterpret_cast<uint32_t*>(row + 2 * (first_k - in_stage));
  const uint4 pairs = to_word_order(eight);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    words[4 * (in_stage % kPiece / 2 + i) + in_stage / kPiece] = (&pairs.x)[i];
}

// With 32 registers, a block fits beside one of the product before it and one of the product after.
template <Dtype kDtype, Dtype kWeightDtype>
__global__ void __maxnreg__(kDtype == Dtype::float32 || kWeightDtype == Dtype::float32 ? 64 : 32)
    norm_kernel(const Input p, const NormedRows out) {
  const uint8_t* x = p.x + blockIdx.x * p.row_stride;
  const uint32_t own_k = blockIdx.y * kBlockK + 8 * threadIdx.x;
  prefetch_to_l2_if(blockIdx.x == 0 && own_k < p.k,
                    p.norm.weight + own_k / 8 * bits_per_element(kWeightDtype));
  let_next_kernel_start();
  wait_for_previous_kernel();

  Eight<kWeightDtype> weight(p.norm.weight, own_k, p.k);
  float squares = 0;
#pragma unroll 1
  for (int64_t k = 8 * threadIdx.x; k < p.k; k += kLoadsInFlight * kBlockK) {
    Eight<kDtype> eights[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) eights[i] = {x, k + i * kBlockK, p.k};
#pragma unroll
    for (const Eight<kDtype>& eight : eights) squares += sum_of_squares(eight);
  }
  const BlockNorm norm(p.norm, p.k, kWarps);
  norm.add(squares, threadIdx.x / kWarpSize);
  __syncthreads();
  const float factor = norm.factor();

  uint8_t* row = out.data + blockIdx.x * out.row_bytes;
  constexpr int kEightBytes = bits_per_element(kDtype);
#pragma unroll 1
  for (int64_t k = own_k; k * kEightBytes < 8 * out.row_bytes; k += gridDim.y * kBlockK) {
    if (k != own_k) weight = {p.norm.weight, k, p.k};
    const Eight<kDtype> result = normalize(p.norm, Eight<kDtype>(x, k, p.k), factor, weight);
    if (kDtype == Dtype::bfloat16 && out.for_wgmma) {
      store_for_wgmma(row, k, result.chunk(0));
    } else {
#pragma unroll
      for (int i = 0; i < result.kWords / 4; ++i)
        reinterpret_cast<uint4*>(row + (k >> 3) * kEightBytes)[i] = result.chunk(i);
    }
  }
}

}  // namespace

void launch_norm(const Product& p, const NormedRows& out, const Queue& queue) {
  const int64_t sharers = std::clamp<int64_t>(queue.card.sm_count / p.m, 1, ceil_div(p.k, kBlockK));
  for (int64_t first = 0; first < p.m; first += kMaxBlocks) {
    const Grid grid = {dim3(std::min(p.m - first, kMaxBlocks), sharers), kThreads};
    const Input in = {p.x.row(0, first), p.x.row_stride, p.k, p.norm};
    const NormedRows rows = {out.data + first * out.row_bytes, out.row_bytes, out.for_wgmma};
    with_float_dtype(p.x.dtype, [&](auto dtype) {
      with_float_dtype(p.norm.dtype, [&](auto weight_dtype) {
        launch<norm_kernel<decltype(dtype)::value, weight_dtype()>>(queue, grid, in, rows);
      });
    });
  }
}

Product normalize_x(const Product& p, Scratch& scratch, const Queue& queue) {
  auto* rows = static_cast<uint8_t*>(scratch.allocate(p.m * normed_row_bytes(p)));
  launch_norm(p, {rows, normed_row_bytes(p)}, queue);
  return after_norm(p, rows);
}

}  // namespace fp4::cuda
