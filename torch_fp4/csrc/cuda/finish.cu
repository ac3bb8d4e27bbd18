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

// Several tokens have one term each.
template <int kTokens>
FP4_DEVICE void add_terms(const PartialSums& sums, const float* first, int tokens,
                          float (&totals)[kTokens][4]) {
  constexpr int kLoads = kTokens > 1 ? kTokens : kTermsInFlight;
  const int count = kTokens > 1 ? min(tokens, kTokens) : sums.terms;
  const int64_t step = kTokens > 1 ? sums.row_length : sums.at(1, 0, 0) - sums.data;
  int done = 0;
#pragma unroll 1
  do {
    uint4 loaded[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i, first += step)
      loaded[i] = load_or_zeros(done + i < count, first);
#pragma unroll
    for (int i = 0; i < 4 * kLoads; ++i)
      totals[i / 4 % kTokens][i % 4] += __uint_as_float((&loaded[i / 4].x)[i % 4]);
  } while (kTokens == 1 && (done += kLoads) < count);
}

// `count` of the four rows exist.
FP4_DEVICE void store(const Parameters& in, int64_t index, int count, float (&v)[4]) {
  const Product& p = in.p;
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
  const int count = min(p.n - row, int64_t(4));
  const GlobalScale& x = p.x.global_scale;
#pragma unroll 1
  for (int64_t first = blockIdx.y * kTokens; first < in.sums.tokens; first += gridDim.y * kTokens) {
    const int tokens = min(in.sums.tokens - first, int64_t(kTokens));
    float totals[kTokens][4] = {};
    add_terms(in.sums, in.sums.at(0, blockIdx.z, first) + column, tokens, totals);
    const int64_t first_token = in.corner.token + first;
    const Finisher finishers[4] = {terms[0].finisher(p, 1), terms[1].finisher(p, 1),
                                   terms[2].finisher(p, 1), terms[3].finisher(p, 1)};
    int64_t index = p.out.index(slice, first_token, p.gate ? row / 2 : row);
    const float* x_scale = x.data + slice * x.slice_stride + first_token * x.row_stride;
#pragma unroll
    for (int j = 0; j < kTokens; ++j, index += p.out.row_stride, x_scale += x.row_stride) {
      if (j >= tokens) break;
      uint32_t token_scale = __float_as_uint(1);
      load_if<4>(x.data, x_scale, token_scale);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        totals[j][i] = finishers[i](totals[j][i], __uint_as_float(token_scale));
      store(in, index, count, totals[j]);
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
    // Each block loads its rows' terms, so those with many tokens fill the GPU only once.
    const int64_t blocks = (tokens() > 1 ? 8 : 32) * queue.card.sm_count;
    const int64_t across = ceil_div(sums.row_length, kThreads * kFinishColumns);
    const int64_t down = std::min(ceil_div(sums.tokens, tokens()), ceil_div(blocks, across));
    launch<finish_kernel<tokens()>>(queue, {dim3(across, down, sums.slices), kThreads}, in);
  });
}

}  // namespace fp4::cuda
