// One token per slice, or few in a grouped product, on sm_80 and later. Memory bandwidth is the
// limit.
//
// A block owns a run of weight rows, balanced to the row. Its warps form a grid: along one axis
// each takes 1024 of k, along the other every so many pairs of rows. A lane keeps its 32
// activations in registers for the whole kernel, and streams its 16 bytes of each row past them,
// so every load is 512 consecutive bytes and nothing but the final sums touches shared memory.
//
// The tensor cores do the multiply-adds. Row g of an mma is not a weight row but the stretch of
// one that quad g holds, column g is the same stretch of x, and the diagonal has the dot products.
#include "cuda/common/activations.cuh"
#include "cuda/common/epilogue.cuh"
#include "cuda/kernels.cuh"

namespace fp4::cuda {
namespace {

// How many pairs of rows a warp loads ahead, into its registers.
constexpr int kPairsInFlight = 2;

struct Parameters {
  Product p;
  int pairs_per_block;
  int longer_blocks;           // the first so many take one pair more
  int pair_step, member_step;  // in stored rows
  int prefetched;              // pairs, into L2
};

// The order in which rows are visited, two at a time. With blocked scales it is the order of the
// scales in memory, so that one block uses the whole of each sector that it fetches.
template <ScaleLayout kLayout>
FP4_DEVICE int row_at(int pair, int member) {
  if (kLayout != ScaleLayout::blocked) return 2 * pair + member;
  return (pair >> 6) * 128 + (pair & 1) * 64 + member * 32 + (pair >> 1 & 31);
}

// One lane's column of pieces. Rows and k past the end are clamped rather than masked: their sums
// are dropped, or meet zeros in x.
template <Format kFormat, ScaleLayout kLayout>
class WeightColumn {
 public:
  FP4_DEVICE WeightColumn(const Parameters& in, int slice, int first_k) : in_(&in) {
    const Product& p = in.p;
    const uint32_t k = min(first_k, int(p.k) - kPiece);
    codes_ = materialize(p.w.data + slice * p.w.slice_stride + k / 2);
    // Blocked scales are loaded a word at a time.
    const uint32_t column = k / block_size(kFormat),
                   in_word = kLayout == ScaleLayout::blocked ? column % 4 : 0;
    scales_ = materialize(p.w.scales.data + slice * p.w.scales.slice_stride +
                          scale_column_offset(kLayout, column - in_word));
    scale_shift_ = 8 * in_word;
  }

  FP4_DEVICE void load_pair(int pair, PackedPiece (&rows)[2]) const {
    // The two rows' words of blocked scales are neighbours.
    const uint2 words =
        kLayout == ScaleLayout::blocked ? load_and_fetch_around(scales(pair, 0)) : uint2{};
#pragma unroll
    for (int member = 0; member < 2; ++member) {
      const uint4 v = load_once(codes(pair, member));
      rows[member] = {{v.x, v.y, v.z, v.w},
                      kLayout == ScaleLayout::blocked
                          ? (&words.x)[member]
                          : load<ScaleBytes<kFormat>>(scales(pair, member))};
    }
  }

  // Apart from the load, so that nothing waits for it early.
  FP4_DEVICE void pick_scales(PackedPiece (&rows)[2]) const {
    rows[0].scales >>= scale_shift_, rows[1].scales >>= scale_shift_;
  }

  // Scales that queued behind the first prefetches of codes would hold up the first products.
  FP4_DEVICE void prefetch_first_scales(int pair) const {
    if (kLayout == ScaleLayout::blocked) prefetch_to_l2(scales(pair, 0));
  }

  // Neighbouring lanes read the same sectors, so each can fetch them for one of the rows.
  FP4_DEVICE void prefetch_pair(int pair) const {
    prefetch_to_l2(codes(pair, threadIdx.x % 2));
    // A tiled layout would need a request for every other lane, which costs more than it saves.
    if (kLayout == ScaleLayout::row) prefetch_to_l2(scales(pair, threadIdx.x % 2));
  }

 private:
  FP4_DEVICE uint32_t row(int pair, int member) const {
    const int stored = kLayout == ScaleLayout::row
                           ? pair * in_->pair_step + member * in_->member_step
                           : row_at<kLayout>(pair, member);
    return min(stored, int(in_->p.n) - 1);
  }
  FP4_DEVICE const uint8_t* codes(int pair, int member) const {
    return codes_ + uint64_t(row(pair, member)) * uint32_t(in_->p.w.row_stride);
  }
  FP4_DEVICE const uint8_t* scales(int pair, int member) const {
    const uint32_t stride = in_->p.w.scales.row_stride;
    if (kLayout == ScaleLayout::blocked)  // the padding makes every pair readable
      return scales_ + (uint64_t(uint32_t(pair) / 64 * 128) * stride + uint32_t(pair) % 64 * 8);
    return scales_ + scale_row_offset(kLayout, row(pair, member), stride);
  }

  const Parameters* in_;
  const uint8_t *codes_, *scales_;
  uint32_t scale_shift_;
};

// A lane's piece of the token.
template <Format kFormat, Source kSource>
class Token {
  // NVFP4 and FP8 values all fit in float16, to which Blackwell converts codes in hardware.
  static constexpr bool kIsFloat16 = FP4_NATIVE_E2M1 && kFormat == Format::nvfp4 &&
                                     (kSource == Source::narrow || kSource == Source::quantized);

 public:
  static constexpr int kParts = kSource == Source::wide ? 2 : 1;
  static constexpr float kCorrection = kIsFloat16 ? 1 : kSumCorrection<kFormat>;

  FP4_DEVICE Token(const Product& p, int slice, int first_k) {
    if constexpr (kSource == Source::bfloat16) {
      const uint8_t* piece = p.x.data + slice * p.x.slice_stride + 2 * first_k;
      const auto load_chunk = [&](int byte) {
        return first_k < p.k ? load<uint4>(piece + byte) : uint4{};
      };
      to_word_order(load_staggered(load_chunk), 0, pairs_[0]);
    } else {
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        load_activations<kFormat, kSource>(p, slice, 0, first_k, part, pairs_[part]);
    }
    if constexpr (kIsFloat16) to_float16_in_memory_order(pairs_[0]);
  }

  FP4_DEVICE void multiply(const PackedPiece (&rows)[2], float (&sums)[kParts][4]) const {
    if constexpr (kIsFloat16) {
      multiply_piece_in_float16(rows, pairs_[0], sums[0]);
    } else {
      multiply_piece<kFormat>(rows, pairs_, sums);
    }
  }

 private:
  Pair pairs_[kParts][kPiece / 2];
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

// Adds up the warps' sums, in a fixed order, and stores the block's rows.
template <ScaleLayout kLayout>
FP4_DEVICE void finish_rows(const Product& p, int token, int slice, int first_pair, int pairs,
                            const float* partial_sums, float correction) {
  const int first = warp_uniform(thread_in_block()), threads = threads_in_block();
  if (first >= 2 * pairs) {
    // Most warps have no row to finish, and make room for the next kernel.
    asm volatile("bar.arrive 0, %0;" ::"r"(threads) : "memory");
    return;
  }
#pragma unroll 1
  for (int start = first; start < 2 * pairs; start += threads) {
    const int i = min(start + lane(), 2 * pairs - 1),
              row = row_at<kLayout>(first_pair + i / 2, i % 2);
    const float token_scale = p.x.global_scale.at(token, 0);
    const Finisher finish = RowTerms(p, slice, row).finisher(p, correction);
    void* out = materialize(address_of(p.out, token, 0, p.gate ? row / 2 : row));
    const bool stores = start + lane() < 2 * pairs && row < p.n && !(p.gate && i % 2);
    // All that needs no sums comes first: what follows holds up the next kernel.
    if (start == first) asm volatile("bar.sync 0, %0;" ::"r"(threads) : "memory");
    float sum = 0;
#pragma unroll 4
    for (int warp = 0; warp < blockDim.y; ++warp) sum += partial_sums[2 * pairs * warp + i];
    float result = finish(sum, token_scale);
    if (p.gate) result = apply_gate_across_lanes(p.gate, result);
    if (stores) store_float(out, p.out.dtype, 0, result);
  }
}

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
template <Format kFormat, ScaleLayout kLayout, Source kSource, bool kGrouped>
__global__ void __maxnreg__(kSource == Source::wide ? 128 : 64)
    gemv_kernel(const __grid_constant__ Parameters in) {
  extern __shared__ float partial_sums[];  // [warps along k][rows of the block]
  const Product& p = in.p;
  const int token = blockIdx.y, block = blockIdx.x;
  const int first_pair = block * in.pairs_per_block + min(block, in.longer_blocks);
  const int pairs = in.pairs_per_block + (block < in.longer_blocks);
  const int step = blockDim.z, begin = first_pair + warp_uniform(threadIdx.z),
            end = first_pair + pairs;
  const int first_k = (threadIdx.y * kWarpSize + threadIdx.x) * kPiece;

  // The offsets may not be written yet. They nearly always are, so they serve as a guess.
  int slice = kGrouped ? max(SliceFinder(p).slice_of(token), 0) : token;
  WeightColumn<kFormat, kLayout> w(in, slice, first_k);
  w.prefetch_first_scales(begin);
#pragma unroll 1
  for (int pair = begin; pair < min(end, begin + in.prefetched * step); pair += step)
    w.prefetch_pair(pair);
  wait_for_previous_kernel();

  const SliceFinder finder(p, kGrouped);
  PackedPiece rows[kPairsInFlight][2];
  const auto load_first_pairs = [&] {
#pragma unroll
    for (int i = 0; i < kPairsInFlight; ++i) w.load_pair(min(begin + i * step, end - 1), rows[i]);
  };
  // The general quantiser needs all the registers.
  if (kSource != Source::quantized) load_first_pairs();
  const Token<kFormat, kSource> x(p, token, first_k);
  if (kSource == Source::quantized) load_first_pairs();
  let_next_kernel_start();
  if constexpr (kGrouped) {
    const int guess = slice;
    slice = finder.slice_of(token);
    if (slice < 0) return zero_rows(p, token, first_pair, pairs);
    if (slice != guess) w = {in, slice, first_k}, load_first_pairs();
  }

  float* own_sum = partial_sums + 2 * (threadIdx.y * pairs + threadIdx.z) + threadIdx.x / 4;
  // Every warp has a pair. Behind a test for that, the first loads would be made to wait for x.
  int round = begin;
  do {
#pragma unroll
    for (int i = 0; i < kPairsInFlight; ++i) {
      const int pair = round + i * step;
      if (i > 0 && pair >= end) break;
      if (pair + in.prefetched * step < end) w.prefetch_pair(pair + in.prefetched * step);
      float sums[x.kParts][4] = {};
      w.pick_scales(rows[i]);
      x.multiply(rows[i], sums);
      if (pair + kPairsInFlight * step < end) w.load_pair(pair + kPairsInFlight * step, rows[i]);
      const float sum = sum_diagonals(sums);
      if ((threadIdx.x & ~4) == 0) *own_sum = sum;
      own_sum += 2 * step;
    }
  } while ((round += kPairsInFlight * step) < end);

  finish_rows<kLayout>(p, token, slice, first_pair, pairs, partial_sums, x.kCorrection);
}

}  // namespace

void launch_gemv(const Product& p, const Plan& plan, const Queue& queue) {
  const int tokens = slices_of_x(p) * p.m;
  const int pairs = gemv_row_pairs(p), blocks = plan.blocks / tokens;
  // Prefetches hold up all loads behind them, those of x too, which only a long run makes up for.
  // Rows that straddle L2's lines fetch more than they ask for.
  const bool prefetches_far = pairs > 2 * blocks * plan.tile.rows && p.w.row_stride % 128 == 0;
  Parameters in = {p,
                   pairs / blocks,
                   pairs % blocks,
                   int(p.stored_row(2)),
                   int(p.stored_row(1)),
                   prefetches_far ? 3 : 2};
  const Grid grid = {dim3(blocks, tokens), dim3(kWarpSize, plan.k_split, plan.tile.rows / 2),
                     2 * sizeof(float) * plan.k_split * ceil_div(pairs, blocks)};
  // Each token of a grouped product is a slice of its own.
  if (p.grouped) in.p.x.slice_stride = p.x.row_stride, in.p.out.slice_stride = p.out.row_stride;
  with_format_and_source(p, [&](auto format, auto source) {
    constexpr Format kFormat = decltype(format)::value;
    constexpr Source kSource = decltype(source)::value;
    if constexpr (kSource == Source::bfloat16 || kSource == Source::wide) {
      if (p.grouped)
        return launch<gemv_kernel<kFormat, ScaleLayout::row, kSource, true>>(queue, grid, in);
    }
    with_constant<ScaleLayout::row, ScaleLayout::blocked, ScaleLayout::aiter>(
        p.w.scales.layout, [&](auto layout) {
          if constexpr (kFormat == Format::mxfp4 || layout() != ScaleLayout::aiter)
            launch<gemv_kernel<kFormat, layout(), kSource, false>>(queue, grid, in);
        });
  });
}

}  // namespace fp4::cuda
