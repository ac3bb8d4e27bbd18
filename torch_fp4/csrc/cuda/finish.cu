// The epilogue as a kernel of its own, for float32 sums in scratch memory.
//
// Shapes: any dense product, or a window of one.
// Layout: see PartialSums. A result's terms are added in order.
// Work split: a thread takes four neighbouring weight rows, for a few tokens.
// Limit: latency with few tokens, and then memory bandwidth.
#include "cuda/common/epilogue.cuh"
#include "cuda/kernels.cuh"

namespace fp4::cuda {
namespace {

constexpr int kThreads = 128, kTokensInFlight = 4, kTermsInFlight = 8;

struct Parameters {
  PartialSums sums;
  Corner corner;
  bool stores_fours;  // 16-bit results, with no gate, in aligned runs of four
  Product p;
};

template <int kTokens>
FP4_DEVICE void add_terms(const PartialSums& sums, int64_t first_token, int64_t column,
                          float (&totals)[kTokens][4]) {
  constexpr int kLoads = kTokens > 1 ? kTokens : kTermsInFlight;
#pragma unroll 1
  for (int first = 0; first < sums.terms; first += kLoads / kTokens) {
    uint4 terms[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int64_t term = first + i / kTokens, token = first_token + i % kTokens;
      terms[i] = load_or_zeros(term < sums.terms && token < sums.tokens,
                               sums.at(term, blockIdx.z, token) + column);
    }
#pragma unroll
    for (int i = 0; i < 4 * kLoads; ++i)
      totals[i / 4 % kTokens][i % 4] += __uint_as_float((&terms[i / 4].x)[i % 4]);
  }
}

FP4_DEVICE void store(const Parameters& in, int64_t slice, int64_t token, int64_t row,
                      float (&v)[4]) {
  const Product& p = in.p;
  const int64_t index = p.out.index(slice, token, p.gate ? row / 2 : row);
  int count = min(p.n - row, int64_t(4));
  if (p.gate) {
    v[0] = apply_gate(p.gate, v[0], v[1]), v[1] = apply_gate(p.gate, v[2], v[3]), count /= 2;
  } else if (p.residual.data) {
    LoadedFloat residuals[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) residuals[i] = load_residual(p, index + i, i < count);
#pragma unroll
    for (int i = 0; i < 4; ++i) v[i] += residuals[i].value(p.residual.dtype);
  }
  if (in.stores_fours) {
    const auto rounded = [&](auto dtype) {
      return uint2{round_two<dtype()>(v[0], v[1]), round_two<dtype()>(v[2], v[3])};
    };
    static_cast<uint2*>(p.out.data)[index >> 2] = p.out.dtype == Dtype::float16
                                                      ? rounded(Constant<Dtype::float16>())
                                                      : rounded(Constant<Dtype::bfloat16>());
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (i < count) store_float(p.out.data, p.out.dtype, index + i * p.out.column_stride, v[i]);
}

// A thread's loads in flight are of kTokens tokens, or else of one token's terms.
template <int kTokens>
__global__ void __launch_bounds__(kThreads) finish_kernel(const __grid_constant__ Parameters in) {
  const Product& p = in.p;
  const int64_t column = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * kFinishColumns;
  const int64_t slice = in.corner.slice + blockIdx.z, row = in.corner.row + column;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (column >= in.sums.row_length || row >= p.n) return;
  const RowTerms terms[4] = {
      {p, slice, row}, {p, slice, row + 1}, {p, slice, row + 2}, {p, slice, row + 3}};
#pragma unroll 1
  for (int64_t first = blockIdx.y * kTokens; first < in.sums.tokens; first += gridDim.y * kTokens) {
    float totals[kTokens][4] = {};
    add_terms(in.sums, first, column, totals);
#pragma unroll
    for (int j = 0; j < kTokens; ++j) {
      if (first + j >= in.sums.tokens) break;
      const int64_t token = in.corner.token + first + j;
      const float token_scale = p.x.global_scale.at(slice, token);
#pragma unroll
      for (int i = 0; i < 4; ++i) totals[j][i] = terms[i].finisher(p, 1)(totals[j][i], token_scale);
      store(in, slice, token, row, totals[j]);
    }
  }
}

}  // namespace

void launch_finish(const Product& p, const PartialSums& sums, const Corner& corner,
                   const Queue& queue) {
  const FloatView<void>& out = p.out;
  const int64_t offsets =
      p.n | out.slice_stride | out.row_stride | reinterpret_cast<uintptr_t>(out.data) / 2;
  const Parameters in = {
      sums, corner,
      !p.gate && out.dtype != Dtype::float32 && out.column_stride == 1 && offsets % 4 == 0, p};
  with_constant<1, kTokensInFlight>(sums.terms == 1 ? kTokensInFlight : 1, [&](auto tokens) {
    // Enough blocks to fill the GPU a few times. More would only load the rows' terms more often.
    const int64_t across = ceil_div(sums.row_length, kThreads * kFinishColumns);
    const int64_t down = std::min(ceil_div(sums.tokens, tokens()),
                                  ceil_div(int64_t(32 * queue.card.sm_count), across));
    launch<finish_kernel<tokens()>>(queue, {dim3(across, down, sums.slices), kThreads}, in);
  });
}

}  // namespace fp4::cuda
