// A layer of experts in two launches and with no sort, for sm_80 and later.
//
// Shapes: one token or a few. Each assignment, which is one of a token's top-k choices, is a GEMV.
// Layout: as in sm80/gemv.cu, a lane keeps 32 elements of x in registers, and weights go straight
//   to registers. The dot products are the diagonal of an mma.
// Work split: every quad has its own weight rows and its own 128 of k, so short rows leave no lane
//   idle. In the first projection a block serves one assignment. In the down projection its quads
//   cover all of a token's experts, and it ends by taking their weighted sum.
// Limit: latency as much as memory bandwidth.
#include "cuda/common/activations.cuh"
#include "cuda/experts/kernels.cuh"

namespace fp4::cuda {
namespace {

constexpr int kPairsInFlight = 2;

// On sm_100 the down projection is one register short of keeping its epilogue's terms through the
// loop. Unpacking to float16 leaves too few on any card.
#if __CUDA_ARCH__ / 100 == 10
constexpr bool kDownLoadsTermsEarly = false;
#else
constexpr bool kDownLoadsTermsEarly = true;
#endif

// A block has `groups` groups of quads. Each group covers k for all the block's assignments, and
// the groups take the pairs of rows in turn.
struct Parameters {
  Divisor quads_per_group, quads_per_row;
  int groups, assignments, assignments_log2;  // the logarithm is rounded up
  int pairs_per_block, longer_blocks;         // the first `longer_blocks` take an extra pair
  Projection projection;
};

// One lane's pieces of its pairs of rows, in order.
template <Format kFormat>
class WeightColumn {
 public:
  FP4_DEVICE WeightColumn(const Projection& in, int expert, int first_k, int end_pair)
      : in_(&in), end_pair_(expert >= 0 ? end_pair : 0) {
    const Operand& w = in.p.w;
    first_ = {materialize(w.data + uint32_t(expert) * w.slice_stride + first_k / 2),
              materialize(w.scales.data + uint32_t(expert) * w.scales.slice_stride +
                          first_k / block_size(kFormat))};
  }

  // Past the last pair, `rows` keeps its old contents.
  FP4_DEVICE void load(int pair, PackedPiece (&rows)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const PackedRow piece = at(pair, i);
      load_once_if(pair < end_pair_, piece.codes, rows[i].words);
      load_if<kScalesPerPiece<kFormat>>(pair < end_pair_, piece.scales, rows[i].scales);
    }
  }

  // Neighbouring lanes read the same sectors, so each can fetch them for one of the rows.
  FP4_DEVICE void prefetch(int pair) const {
    const PackedRow piece = at(pair, threadIdx.x % 2);
    prefetch_to_l2_if(pair < end_pair_, piece.codes);
    prefetch_to_l2_if(pair < end_pair_, piece.scales);
  }

 private:
  FP4_DEVICE PackedRow at(int pair, int member) const {
    const uint32_t row = in_->stored_row(2 * pair) + member * in_->next_row;
    return {row_address(first_.codes, row, in_->p.w.row_stride),
            row_address(first_.scales, row, in_->p.w.scales.row_stride)};
  }

  const Projection* in_;
  int end_pair_;
  PackedRow first_;
};

// A thread runs the epilogue of at most one pair of rows, for one assignment. It loads that pair's
// scales and biases before the main loop, since nothing would hide their latency after it.
template <Dtype kDtype, bool kIsFirst>
class OwnPair {
 public:
  FP4_DEVICE OwnPair(const Parameters& in, int first_pair, int pairs)
      : in_(in), first_pair_(first_pair), pairs_(pairs) {}

  FP4_DEVICE int assignment() const { return blockIdx.y * in_.assignments + place(); }

  FP4_DEVICE void load_terms(int expert) {
    has_sums_ = expert >= 0 && pair() < pairs_ && place() < in_.assignments;
    const Assignments& given = in_.projection.routing.assignments;
    if (!kIsFirst) weight_ = {given.weights, given.weight_dtype, assignment(), has_sums_};
    terms_.load(in_.projection, expert, row(), has_sums_);
  }

  // `partial_sums` is [quads of a group][pairs]. The whole block calls it.
  FP4_DEVICE void finish(const float2* partial_sums, float correction) const {
    const Projection& projection = in_.projection;
    const Product& p = projection.p;
    const Finisher finish_first = terms_.finisher(p, 0, correction),
                   finish_second = terms_.finisher(p, 1, correction);
    const float weight = weight_.value(projection.routing.assignments.weight_dtype);
    __syncthreads();
    if (!__any_sync(kAllLanes, pair() < pairs_)) return;
    float first = 0, second = 0;
    if (has_sums_) {
      const float2* own = partial_sums + place() * in_.quads_per_row.value * pairs_ + pair();
#pragma unroll 4
      for (int quad = 0; quad < in_.quads_per_row.value; ++quad)
        first += own[quad * pairs_].x, second += own[quad * pairs_].y;
      first = finish_first(first, 1), second = finish_second(second, 1);
    }
    if constexpr (kIsFirst) {
      void* out = result_column(p, row()) + 2 * blockIdx.y * p.out.row_stride;
      with_activation<kDtype>(projection,
                              [&](auto store) { store(has_sums_, out, first, second); });
    } else {
      add_assignments(first, second, weight);
    }
  }

 private:
  FP4_DEVICE int pair() const { return threadIdx.x >> (kIsFirst ? 0 : in_.assignments_log2); }
  FP4_DEVICE int row() const { return 2 * (first_pair_ + pair()); }
  // Among the block's assignments.
  FP4_DEVICE int place() const {
    return kIsFirst ? 0 : threadIdx.x - (pair() << in_.assignments_log2);
  }

  FP4_DEVICE void add_assignments(float first, float second, float weight) const {
    FloatPiece<kDtype, 2> rounded;
    rounded.words[0] = round_two<kDtype>(first, second);
    first = weight * rounded[0], second = weight * rounded[1];
#pragma unroll 1
    for (int distance = 1; distance < in_.assignments; distance *= 2) {
      first += __shfl_xor_sync(kAllLanes, first, distance);
      second += __shfl_xor_sync(kAllLanes, second, distance);
    }
    if (pair() >= pairs_ || place() != 0) return;
    const FloatView<void>& out = in_.projection.p.out;
    const int64_t index = blockIdx.y * out.row_stride + row();
    store_float(out.data, out.dtype, index, first);
    store_float(out.data, out.dtype, index + 1, second);
  }

  const Parameters& in_;
  int first_pair_, pairs_;
  bool has_sums_;
  PairTerms terms_;
  LoadedFloat weight_;
};

// Zeros unless it is `present`.
FP4_DEVICE FloatPiece<Dtype::bfloat16> load_piece(const uint8_t* piece, bool present) {
  return load_staggered([&](int byte) { return load_or_zeros(present, piece + byte); });
}

template <Dtype kDtype, int kParts>
FP4_DEVICE void split_piece(const FloatPiece<Dtype::bfloat16>& bits,
                            Pair (&x)[kParts][kPiece / 2]) {
#pragma unroll
  for (int part = 0; part < kParts; ++part)
    to_word_order(bit_cast<FloatPiece<kDtype>>(bits), part, x[part]);
}

template <Format kFormat, Dtype kDtype, bool kIsFirst>
__global__ void __maxnreg__((64 * kExpertsParts<kFormat, kDtype>))
    gemv_kernel(const __grid_constant__ Parameters in) {
  constexpr int kParts = kExpertsParts<kFormat, kDtype>;
  extern __shared__ float2 partial_sums[];
  const Projection& projection = in.projection;
  const Product& p = projection.p;
  const int first_pair = blockIdx.x * in.pairs_per_block + min(int(blockIdx.x), in.longer_blocks);
  const int pairs = in.pairs_per_block + (blockIdx.x < in.longer_blocks), end = first_pair + pairs;
  uint32_t group = threadIdx.x / 4;
  const uint32_t quad = in.quads_per_group.peel(group);
  uint32_t place = quad;
  const int first_k = (in.quads_per_row.peel(place) * 4 + threadIdx.x % 4) * kPiece;
  const int assignment = kIsFirst ? blockIdx.y : blockIdx.y * in.assignments + place;
  const int begin = first_pair + group;
  const bool works = group < in.groups && first_k < int(p.k);
  const Routing& routing = projection.routing;
  OwnPair<kDtype, kIsFirst> own_pair(in, first_pair, pairs);
  PackedPiece rows[kPairsInFlight][2] = {};
  Pair x[kParts][kPiece / 2];
  const uint32_t x_row = kIsFirst ? routing.top_k.quotient(assignment) : assignment;
  const uint8_t* own_x = row_address(p.x.data + 2 * first_k, x_row, p.x.row_stride);

  const auto column_of = [&](int expert) {
    return WeightColumn<kFormat>(projection, expert, first_k, works ? end : 0);
  };
  if constexpr (kIsFirst) {
    // The previous kernel may not have written the routing yet. It nearly always has, so that
    // serves as a guess of what to prefetch.
    const WeightColumn<kFormat> guess = column_of(routing.expert_of(assignment));
#pragma unroll
    for (int i = 0; i < kPairsInFlight; ++i) guess.prefetch(begin + i * in.groups);
    wait_for_previous_kernel();
    let_next_kernel_start();
  }
  const int expert = routing.expert_of(assignment);
  const int finished_expert = kIsFirst ? expert : routing.expert_of(own_pair.assignment());
  const WeightColumn<kFormat> w = column_of(expert);
  FloatPiece<Dtype::bfloat16> bits;
  if (kIsFirst) bits = load_piece(own_x, works);
#pragma unroll
  for (int i = 0; i < kPairsInFlight; ++i) w.load(begin + i * in.groups, rows[i]);
  constexpr bool kLoadsTermsEarly =
      kExpertsOperands<kFormat, kDtype> == Dtype::bfloat16 && (kIsFirst || kDownLoadsTermsEarly);
  if constexpr (kLoadsTermsEarly) own_pair.load_terms(finished_expert);
  if constexpr (!kIsFirst) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    bits = load_piece(own_x, works && expert >= 0);
  }
  split_piece<kExpertsSplitAs<kFormat, kDtype>>(bits, x);

  // Of a quad, this lane receives the diagonal's elements.
  const bool holds_sums = threadIdx.x % 4 == lane() / 8 && group < in.groups;
  const bool is_odd = threadIdx.x & 4;
#pragma unroll 1
  for (int round = 0; round < pairs; round += kPairsInFlight * in.groups) {
#pragma unroll
    for (int i = 0; i < kPairsInFlight; ++i) {
      if (i > 0 && round + i * in.groups >= pairs) break;
      const int pair = begin + round + i * in.groups;
      float sums[kParts][4] = {};
      multiply_piece<kFormat, kExpertsOperands<kFormat, kDtype>>(rows[i], x, sums);
      w.load(pair + kPairsInFlight * in.groups, rows[i]);
#pragma unroll
      for (int j = 0; j < 4 * (kParts - 1); ++j) sums[0][j] += sums[kParts - 1][j];
      if (holds_sums && pair < end)
        partial_sums[quad * pairs + pair - first_pair] = {is_odd ? sums[0][1] : sums[0][0],
                                                          is_odd ? sums[0][3] : sums[0][2]};
    }
  }
  if constexpr (!kLoadsTermsEarly) own_pair.load_terms(finished_expert);
  own_pair.finish(partial_sums, kSumCorrection<kFormat>);
}

}  // namespace

void launch_experts_gemv(const Projection& projection, const Queue& queue) {
  const Product& p = projection.p;
  const Routing& routing = projection.routing;
  const int assignments = projection.is_first() ? 1 : routing.top_k.value;
  const int assignments_log2 = log2_of(std::bit_ceil(unsigned(assignments)));
  const int quads_per_row = ceil_div(p.k, kExpertsQuadK), quads = assignments * quads_per_row;
  const int columns = routing.count / assignments, pairs = p.n / 2;

  // Small blocks make room for the next kernel early, but that helps only in the first projection.
  const int sm_threads = 1024 / x_parts(p), group_threads = 4 * quads;
  const int most_groups = projection.is_first() ? ceil_div(224, group_threads)
                                                : std::max(sm_threads / 2 / group_threads, 1);
  const int most_threads = round_up(most_groups * group_threads, kWarpSize);
  const int wave =
      std::max(std::max(sm_threads / most_threads, 1) * queue.card.sm_count / columns, 1);
  // A block has a thread for each of its results, and room for their partial sums.
  const int most_pairs = std::min(most_threads >> assignments_log2, 4096 / quads);
  const int blocks = std::min(round_up(ceil_div(pairs, most_pairs), wave), pairs);
  const int block_pairs = ceil_div(pairs, blocks);
  const int groups = ceil_div(block_pairs, ceil_div(block_pairs, most_groups));
  const int threads =
      round_up(std::max(groups * group_threads, block_pairs << assignments_log2), kWarpSize);

  const Parameters in = {Divisor(quads),   Divisor(quads_per_row), groups,         assignments,
                         assignments_log2, pairs / blocks,         pairs % blocks, projection};
  const Grid grid = {dim3(blocks, columns), dim3(threads), quads * block_pairs * sizeof(float2)};
  with_experts_types(p, [&](auto format, auto dtype) {
    if (projection.is_first()) return launch<gemv_kernel<format(), dtype(), true>>(queue, grid, in);
    launch<gemv_kernel<format(), dtype(), false>>(queue, grid, in);
  });
}

}  // namespace fp4::cuda
