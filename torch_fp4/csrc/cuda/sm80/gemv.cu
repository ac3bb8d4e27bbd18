// GEMV for sm_80 and later.
//
// Shapes: one token for each slice of a batch, or a few tokens in a grouped GEMM.
// Layout: a lane keeps 32 elements of x in registers for the whole kernel. Weights bypass shared
//   memory: each of a warp's loads is 512 consecutive bytes of a row.
// Work split: each block has a share of the pairs of weight rows. Its warps split k, 1024 each, and
//   take those pairs in turn.
// Limit: memory bandwidth.
//
// The tensor cores do the multiply-adds. A stretch is the 128 of k that one quad holds. Row g of an
// mma is quad g's stretch of a weight row, column g is the same stretch of x, and the diagonal has
// the dot products.
#include "cuda/common/epilogue.cuh"
#include "cuda/kernels.cuh"
#include "cuda/sm80/gemv_token.cuh"

namespace fp4::cuda {
namespace {

// What the first loads need comes first: each 64 bytes of parameters cost a cache miss.
struct Parameters {
  int pairs_per_block;
  int longer_blocks;                           // the first so many take one pair more
  uint32_t pair_step, member_step, turn_step;  // in stored rows; the last to a warp's next pair
  uint32_t k, last_row, code_stride, scale_stride;
  const uint8_t *codes, *scales;
  int64_t code_slice_stride, scale_slice_stride;
  bool
      is_brief;  // no warp has more than two pairs, so a second prefetch would only delay the first
  Product p;
};

// Either of the last two has row-major scales.
enum class Mode { plain, grouped, normed };

// The order in which rows are visited, two at a time. With blocked scales it is the order of the
// scales in memory, so that one block uses the whole of each sector that it fetches.
template <ScaleLayout kLayout>
FP4_DEVICE int row_at(int pair, int member) {
  if (kLayout != ScaleLayout::blocked) return 2 * pair + member;
  return (pair >> 6) * 128 + (pair & 1) * 64 + member * 32 + (pair >> 1 & 31);
}

// A block's pairs. With row-major scales the blocks take the pairs in turn, since memory is faster
// when they all read one region. With tiled scales each has a range.
template <ScaleLayout kLayout>
struct Share {
  int first_in_range, count;

  FP4_DEVICE explicit Share(const Parameters& in)
      : first_in_range(blockIdx.x * in.pairs_per_block + min(int(blockIdx.x), in.longer_blocks)),
        count(in.pairs_per_block + (blockIdx.x < in.longer_blocks)) {}

  FP4_DEVICE int pair(int index) const {
    return kLayout == ScaleLayout::row ? blockIdx.x + index * gridDim.x : first_in_range + index;
  }
};

// One lane's column of pieces, from which it loads one pair of rows after another. k past the end
// is clamped rather than masked, since it meets zeros in x.
template <Format kFormat, ScaleLayout kLayout>
class WeightColumn {
 public:
  FP4_DEVICE WeightColumn(const Parameters& in, int slice, int first_k, Share<kLayout> share,
                          int first)
      : in_(&in), pair_(share.pair(first)), end_(share.pair(share.count)) {
    const uint32_t k = min(uint32_t(first_k), in.k - kPiece);
    codes_ = materialize(in.codes + uint32_t(slice) * in.code_slice_stride + k / 2);
    // Blocked scales are loaded a word at a time.
    const uint32_t column = k / block_size(kFormat),
                   in_word = kLayout == ScaleLayout::blocked ? column % 4 : 0;
    scales_ = materialize(in.scales + uint32_t(slice) * in.scale_slice_stride +
                          scale_column_offset(kLayout, column - in_word));
    scale_shift_ = 8 * in_word;
  }

  // Rows past the end are clamped too, and their sums dropped.
  FP4_DEVICE void load_next(PackedPiece (&rows)[2]) {
    if (pair_ < end_) {
      // The two rows' words of blocked scales are neighbours.
      const uint2 words =
          kLayout == ScaleLayout::blocked ? load_and_fetch_around(scales(0)) : uint2{};
#pragma unroll
      for (int member = 0; member < 2; ++member) {
        const uint4 v = load_once(codes(member));
        rows[member] = {{v.x, v.y, v.z, v.w},
                        kLayout == ScaleLayout::blocked
                            ? (&words.x)[member]
                            : load<ScaleBytes<kFormat>>(scales(member))};
      }
    }
    pair_ += blockDim.z;
  }

  // Apart from the load, so that nothing waits for it early.
  FP4_DEVICE void pick_scales(PackedPiece (&rows)[2]) const {
    rows[0].scales >>= scale_shift_, rows[1].scales >>= scale_shift_;
  }

  // Scales that queued behind the first prefetches of codes would hold up the first products.
  // Later ones would need a request for every other lane, which costs more than it saves.
  FP4_DEVICE void prefetch_first() const {
    if (kLayout == ScaleLayout::blocked) prefetch_to_l2(scales(0));
    prefetch_to_l2(codes(threadIdx.x % 2));
  }
  FP4_DEVICE void prefetch_after_next() const {}  // two pairs are in flight instead

 private:
  FP4_DEVICE uint32_t row(int member) const {
    return min(uint32_t(row_at<kLayout>(pair_, member)), in_->last_row);
  }
  FP4_DEVICE const uint8_t* codes(int member) const {
    return row_address(codes_, row(member), in_->code_stride);
  }
  FP4_DEVICE const uint8_t* scales(int member) const {
    const uint32_t stride = in_->scale_stride, pair = pair_;
    if (kLayout == ScaleLayout::blocked)  // the padding makes every pair readable
      return scales_ + (uint64_t(pair / 64 * 128) * stride + pair % 64 * 8);
    return scales_ + scale_row_offset(kLayout, row(member), stride);
  }

  const Parameters* in_;
  int pair_, end_;
  const uint8_t *codes_, *scales_;
  uint32_t scale_shift_;
};

// With row-major scales the pairs are evenly spaced. Stepping two pointers, with no branch, takes a
// tenth off the main loop.
template <Format kFormat>
class WeightColumn<kFormat, ScaleLayout::row> {
 public:
  FP4_DEVICE WeightColumn(const Parameters& in, int slice, int first_k,
                          Share<ScaleLayout::row> share, int first)
      : in_(&in),
        left_(materialize(share.count - first)),
        lone_rows_(materialize(2 * share.pair(share.count - 1) == in.last_row)) {
    const uint32_t k = min(uint32_t(first_k), in.k - kPiece),
                   row = share.pair(first) * in.pair_step;
    next_ = {
        row_address(in.codes + uint32_t(slice) * in.code_slice_stride + k / 2, row, in.code_stride),
        row_address(in.scales + uint32_t(slice) * in.scale_slice_stride + k / block_size(kFormat),
                    row, in.scale_stride)};
  }

  // With an odd n, the last pair keeps an earlier second row, whose sums are dropped.
  FP4_DEVICE void load_next(PackedPiece (&rows)[2]) {
#pragma unroll
    for (int member = 0; member < 2; ++member) {
      const bool present = left_ > member * lone_rows_;
      const PackedRow piece = below(member * in_->member_step);
      load_once_if(present, piece.codes, rows[member].words);
      load_if<kScalesPerPiece<kFormat>>(present, piece.scales, rows[member].scales);
    }
    next_ = below(in_->turn_step), left_ -= blockDim.z;
  }

  FP4_DEVICE void pick_scales(PackedPiece (&)[2]) const {}  // a load brings only the lane's own

  // Neighbouring lanes read the same sectors, so each can fetch them for one of the rows.
  FP4_DEVICE void prefetch_first() const { prefetch(true, own_member()); }
  FP4_DEVICE void prefetch_after_next() const {
    prefetch(left_ > int(blockDim.z), own_member() + in_->turn_step);
  }

 private:
  FP4_DEVICE uint32_t own_member() const { return threadIdx.x % 2 * in_->member_step; }
  FP4_DEVICE PackedRow below(uint32_t rows) const {
    return {next_.codes + uint64_t(rows) * in_->code_stride,
            next_.scales + uint64_t(rows) * in_->scale_stride};
  }
  FP4_DEVICE void prefetch(bool wanted, uint32_t rows) const {
    prefetch_to_l2_if(wanted, below(rows).codes), prefetch_to_l2_if(wanted, below(rows).scales);
  }

  const Parameters* in_;
  int left_, lone_rows_;  // pairs from the next one on, and how many of those have one row
  PackedRow next_;
};

// Sums the two diagonals of an mma's result. Lane 0 gets the upper one and lane 4 the lower.
template <int kParts>
FP4_DEVICE float sum_diagonals(const float (&parts)[kParts][4]) {
  float sums[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    sums[i] = kParts == 1 ? parts[0][i] : parts[0][i] + parts[kParts - 1][i];
  const bool odd_row = threadIdx.x & 4;
  float sum = odd_row ? sums[3] : sums[0];
  sum += __shfl_xor_sync(kAllLanes, odd_row ? sums[1] : sums[2], 4);
  sum += __shfl_xor_sync(kAllLanes, sum, 9);
  return sum + __shfl_xor_sync(kAllLanes, sum, 18);
}

// A thread finishes at most one row of its block. It loads that row's terms before the main loop,
// since nothing would hide their latency after it.
template <ScaleLayout kLayout, bool kScalesToken>
class OwnRow {
 public:
  FP4_DEVICE OwnRow(const Product& p, int token, int slice, Share<kLayout> share)
      : p_(p), token_(token), share_(share) {
    if (!is_in_use()) return;
    terms_ = {p, slice, row()};
    residual_ = load_residual(p, row(), row() < p.n);
    if (kScalesToken) token_scale_ = p.x.global_scale.at(token, 0);
  }

  // Adds up the warps' sums in a fixed order. The whole block calls it.
  FP4_DEVICE void finish(const float* partial_sums, float correction) const {
    // All that needs no sums comes first: what follows the barrier holds up the next kernel.
    Finisher finish = {};
    float residual = 0;
    void* out = nullptr;
    if (is_in_use()) {
      finish = terms_.finisher(p_, correction);
      residual = residual_.value(p_.residual.dtype);
      if (thread_in_block() < 2 * share_.count && row() < p_.n && !(p_.gate && row() % 2))
        out = materialize(address_of(p_.out, token_, 0, p_.gate ? row() / 2 : row()));
    }
    __syncthreads();
    if (!is_in_use()) return;
    float sum = 0;
#pragma unroll 4
    for (int warp = 0; warp < blockDim.y; ++warp)
      sum += partial_sums[2 * share_.count * warp + index()];
    float result = finish(sum, token_scale_);
    result = p_.gate ? apply_gate_across_lanes(p_.gate, result) : result + residual;
    if (out) store_float(out, p_.out.dtype, 0, result);
  }

 private:
  FP4_DEVICE bool is_in_use() const {
    return thread_in_block() - int(threadIdx.x) < 2 * share_.count;
  }
  FP4_DEVICE int index() const { return min(thread_in_block(), 2 * share_.count - 1); }
  FP4_DEVICE int row() const { return row_at<kLayout>(share_.pair(index() / 2), index() % 2); }

  const Product& p_;
  int token_;
  Share<kLayout> share_;
  RowTerms terms_;
  LoadedFloat residual_;
  float token_scale_ = 1;
};

// For a token that no group has.
FP4_DEVICE void zero_rows(const Product& p, int token, int first_pair, int pairs) {
  const int per_pair = p.gate ? 1 : 2,
            end = min(per_pair * (first_pair + pairs), int(result_columns(p)));
#pragma unroll 1
  for (int column = per_pair * first_pair + thread_in_block(); column < end;
       column += threads_in_block())
    store_float(p.out.data, p.out.dtype, p.out.index(token, 0, column), 0);
}

// 64 registers let 32 warps share a multiprocessor.
template <Format kFormat, ScaleLayout kLayout, Source kSource, Mode kMode>
__global__ void __maxnreg__(kSource == Source::wide ? 128 : 64)
    gemv_kernel(const __grid_constant__ Parameters in) {
  constexpr bool kGrouped = kMode == Mode::grouped, kNormed = kMode == Mode::normed;
  // A warp loads the next pair of rows, and prefetches the one after to L2. Tiled scales are not
  // prefetched and wide x has half the warps, so they load two.
  constexpr int kPairsInFlight = kLayout == ScaleLayout::row && kSource != Source::wide ? 1 : 2;
  // Any normalised token, and then the sums as [warps along k][rows of the block].
  extern __shared__ uint4 shared[];
  float* partial_sums =
      reinterpret_cast<float*>(shared + (kNormed ? NormedToken::length(blockDim.y) : 0));
  const Product& p = in.p;
  const Share<kLayout> share(in);
  const int token = blockIdx.y, pairs = share.count;
  const int step = blockDim.z, begin = warp_uniform(threadIdx.z);
  const int first_k = (threadIdx.y * kWarpSize + threadIdx.x) * kPiece;

  // The offsets may not be written yet. They nearly always are, so they serve as a guess.
  int slice = kGrouped ? max(SliceFinder(p).slice_of(token), 0) : token;
  WeightColumn<kFormat, kLayout> w(in, slice, first_k, share, begin);
  if (kNormed) NormedToken::prefetch_weight(p);
  w.prefetch_first();
  if (!in.is_brief) w.prefetch_after_next();
  wait_for_previous_kernel();

  const SliceFinder finder(p, kGrouped);
  PackedPiece rows[kPairsInFlight][2] = {};
  const auto load_first_pairs = [&] {
#pragma unroll
    for (int i = 0; i < kPairsInFlight; ++i) w.load_next(rows[i]);
  };
  const auto x = [&] {
    if constexpr (kNormed) {
      NormedToken::write(p, shared, load_first_pairs);
      return Token<kFormat, kSource>(shared);
    } else {
      // The general quantiser needs all the registers.
      if (kSource != Source::quantized) load_first_pairs();
      return Token<kFormat, kSource>(p, token, first_k);
    }
  }();
  if (kSource == Source::quantized) load_first_pairs();
  let_next_kernel_start();
  if constexpr (kGrouped) {
    const int guess = slice;
    slice = finder.slice_of(token);
    if (slice < 0) return zero_rows(p, token, share.first_in_range, pairs);
    if (slice != guess) w = {in, slice, first_k, share, begin}, load_first_pairs();
  }
  constexpr bool kScalesToken = kSource == Source::narrow || kSource == Source::quantized;
  const OwnRow<kLayout, kScalesToken> own_row(p, token, slice, share);

  float* own_sums = partial_sums + 2 * threadIdx.y * pairs + threadIdx.x / 4;
  // Every warp has a pair. Behind a test for that, the first loads would be made to wait for x.
  int round = begin;
  do {
#pragma unroll
    for (int i = 0; i < kPairsInFlight; ++i) {
      if (i > 0 && round + i * step >= pairs) break;
      w.prefetch_after_next();
      float sums[x.kParts][4] = {};
      w.pick_scales(rows[i]);
      x.multiply(rows[i], sums);
      w.load_next(rows[i]);
      const float sum = sum_diagonals(sums);
      if ((threadIdx.x & ~4) == 0) own_sums[2 * (round + i * step)] = sum;
    }
    // Left alone, some warps fall microseconds behind, and end with too few loads in flight.
    if (round - begin + (kPairsInFlight + 2) * step <= pairs) __syncthreads();
  } while ((round += kPairsInFlight * step) < pairs);

  own_row.finish(partial_sums, x.kCorrection);
}

}  // namespace

void launch_gemv(const Product& p, const Plan& plan, const Queue& queue) {
  const int tokens = slices_of_x(p) * p.m;
  const int pairs = gemv_row_pairs(p), blocks = plan.blocks / tokens;
  const int most_pairs = ceil_div(pairs, blocks), row_warps = plan.tile.rows / 2;
  Parameters in = {.pairs_per_block = pairs / blocks,
                   .longer_blocks = pairs % blocks,
                   .pair_step = uint32_t(p.stored_row(2)),
                   .member_step = uint32_t(p.stored_row(1)),
                   .turn_step = uint32_t(p.stored_row(2 * row_warps * blocks)),
                   .k = uint32_t(p.k),
                   .last_row = uint32_t(p.n - 1),
                   .code_stride = uint32_t(p.w.row_stride),
                   .scale_stride = uint32_t(p.w.scales.row_stride),
                   .codes = p.w.data,
                   .scales = p.w.scales.data,
                   .code_slice_stride = p.w.slice_stride,
                   .scale_slice_stride = p.w.scales.slice_stride,
                   .is_brief = most_pairs <= 2 * row_warps,
                   .p = p};
  // Each token of a grouped product is a slice of its own.
  if (p.grouped) in.p.x.slice_stride = p.x.row_stride, in.p.out.slice_stride = p.out.row_stride;
  const size_t token_bytes = p.norm ? sizeof(uint4) * NormedToken::length(plan.k_split) : 0;
  const Grid grid = {dim3(blocks, tokens), dim3(kWarpSize, plan.k_split, row_warps),
                     token_bytes + 2 * sizeof(float) * plan.k_split * most_pairs};

  with_format_and_source(p, [&](auto format, auto source) {
    constexpr Format kFormat = decltype(format)::value;
    constexpr Source kSource = decltype(source)::value;
    constexpr ScaleLayout kRow = ScaleLayout::row;
    if constexpr (is_direct(kSource) || (kSource == Source::wide && kFormat == Format::mxfp4)) {
      if (p.grouped)
        return launch<gemv_kernel<kFormat, kRow, kSource, Mode::grouped>>(queue, grid, in);
    }
    if constexpr (kSource == Source::bfloat16) {
      if (p.norm) return launch<gemv_kernel<kFormat, kRow, kSource, Mode::normed>>(queue, grid, in);
    }
    with_constant<kRow, ScaleLayout::blocked, ScaleLayout::aiter>(
        p.w.scales.layout, [&](auto layout) {
          if constexpr (kFormat == Format::mxfp4 ||
                        (layout() != ScaleLayout::aiter && kSource != Source::wide))
            launch<gemv_kernel<kFormat, layout(), kSource, Mode::plain>>(queue, grid, in);
        });
  });
}

}  // namespace fp4::cuda
