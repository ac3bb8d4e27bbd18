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
#include "cuda/common/activations.cuh"
#include "cuda/common/divisor.cuh"
#include "cuda/common/norm.cuh"
#include "cuda/sm90/fp8_pass.cuh"
#include "cuda/sm90/fp8_tables.cuh"

namespace fp4::cuda::sm90 {
namespace {

constexpr Format kMxfp4 = Format::mxfp4;
constexpr int kMostThreads = 512, kMxfp4Threads = 128;

struct Parameters {
  uint32_t weight_blocks, all_tokens, lanes_per_row_log2, padded_k;
  Divisor rows, tokens, repeats;  // the first two in each slice
  RowMap map;
  uint8_t *x, *tops;
  float *x_factors, *w_factors;
  uintptr_t scales_begin, scales_end;
  Product p;
};

// The largest of every `step`-th scale of a row, from `first` on.
FP4_DEVICE uint32_t largest_scale(const uint8_t* row, ScaleLayout layout, int count, int first,
                                  int step) {
  uint32_t largest = 0;
#pragma unroll 8
  for (int column = first; column < count; column += step)
    largest = max(largest, load<uint8_t>(row + scale_column_offset(layout, column)));
  return largest;
}

// The same for consecutive scales, by aligned chunks of 16 bytes that reach beyond the row.
FP4_DEVICE uint32_t largest_in_chunks(const uint8_t* row, int count, int first, int step) {
  constexpr int kInFlight = 4;
  uint32_t largest = 0;  // in the upper byte of either half
  const int skew = reinterpret_cast<uintptr_t>(row) % 16;
#pragma unroll 1
  for (int start = 16 * first - skew; start < count; start += 16 * kInFlight * step) {
    uint4 chunks[kInFlight];
#pragma unroll
    for (int i = 0, at = start; i < kInFlight; ++i, at += 16 * step)
      chunks[i] = load_or_zeros(at < count, row + at);
#pragma unroll
    for (int i = 0; i < 4 * kInFlight; ++i) {
      const int at = start + i / 4 * 16 * step + i % 4 * 4;
      uint32_t word = (&chunks[i / 4].x)[i % 4] & __funnelshift_lc(~0u, 0, 8 * max(count - at, 0));
      if (i < 4) word &= __funnelshift_lc(0, ~0u, 8 * max(-at, 0));
      largest = __vmaxu2(largest, __vmaxu2(word, word << 8));
    }
  }
  return max(largest >> 24, largest >> 8 & 0xFF);
}

FP4_DEVICE void find_tops(const Parameters& in) {
  const Product& p = in.p;
  const uint32_t lanes = 1 << in.lanes_per_row_log2, member = threadIdx.x & lanes - 1;
  const uint32_t all_rows = p.slices * in.rows.value,
                 index = (blockIdx.x * blockDim.y + threadIdx.y) *
                             (blockDim.x >> in.lanes_per_row_log2) +
                         (threadIdx.x >> in.lanes_per_row_log2);
  uint32_t slice = min(index, all_rows - 1);
  const uint32_t row = p.stored_row(min(in.rows.peel(slice), uint32_t(p.n) - 1));
  const uint8_t* scales = p.w.scales.row(slice, row);
  const int count = uint32_t(p.k) / block_size(p.format);
  const uintptr_t address = reinterpret_cast<uintptr_t>(scales);
  const bool has_room =
      address / 16 * 16 >= in.scales_begin && round_up(address + count, 16) <= in.scales_end;
  uint32_t top = p.w.scales.layout == ScaleLayout::row && has_room
                     ? largest_in_chunks(scales, count, member, lanes)
                     : largest_scale(scales, p.w.scales.layout, count, member, lanes);
  for (int other = 1; other < lanes; other *= 2)
    top = max(top, __shfl_xor_sync(kAllLanes, top, other));
  if (member != 0 || index >= all_rows) return;
  in.tops[index] = top;
  in.w_factors[slice * in.rows.value + row] =
      p.w.global_scale.at(slice, row) *
      (p.format == kMxfp4 ? RowTables<kMxfp4>::factor(top) : RowTables<Format::nvfp4>::factor(top));
}

FP4_DEVICE uint32_t largest_in_token(uint32_t value) {
  __shared__ uint32_t of_warp[kMostThreads / kWarpSize];
  value = __reduce_max_sync(kAllLanes, value);
  if (blockDim.x == kWarpSize) return value;
  if (lane() == 0) of_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return __reduce_max_sync(kAllLanes, lane() < blockDim.x / kWarpSize ? of_warp[lane()] : 0);
}

// Where a token comes from and goes to.
struct TokenPlace {
  uint32_t slice, token;
  int to;  // negative if nowhere

  FP4_DEVICE explicit TokenPlace(const Parameters& in)
      : slice((blockIdx.x - in.weight_blocks) * blockDim.y + threadIdx.y) {
    to = slice >= in.all_tokens ? -1 : in.map.rows ? load_from_l2(in.map.rows + slice) : int(slice);
    token = in.tokens.peel(slice);
    if (in.map.rows) token = in.map.repeats ? in.repeats.quotient(token) : to;
  }
};

// The 16 elements that make one chunk of the result: four from each piece of a stage.
template <Dtype kDtype>
FP4_DEVICE FloatPiece<kDtype, 16> load_chunk(const uint8_t* row, uint32_t chunk, uint32_t k) {
  constexpr int kWords = bits_per_element(kDtype) / 8;
  struct alignas(4 * kWords) Four {
    uint32_t words[kWords];
  };
  FloatPiece<kDtype, 16> x;
#pragma unroll
  for (uint32_t piece = 0; piece < 4; ++piece) {
    const uint32_t first = chunk / 8 * kWgmmaStageK + piece * kPiece + chunk % 8 * 4;
    const Four four = first < k ? load<Four>(row + first * kWords) : Four{};
#pragma unroll
    for (int i = 0; i < kWords; ++i) x.words[piece * kWords + i] = four.words[i];
  }
  return x;
}

template <Dtype kDtype>
FP4_DEVICE uint4 round_to_e4m3(const FloatPiece<kDtype, 16>& x, float factor) {
  const auto two = [&](int i) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({x[i] * factor, x[i + 1] * factor}, __NV_SATFINITE, __NV_E4M3);
  };
  const auto four = [&](int i) { return permute_bytes(two(i), two(i + 2), 0x5410); };
  return {four(0), four(4), four(8), four(12)};
}

// A thread keeps its first chunks in registers, and reads those of a longer row again.
template <Dtype kDtype, bool kNormed>
FP4_DEVICE void narrow_token(const Parameters& in, const TokenPlace& place) {
  using Chunk = FloatPiece<kDtype, 16>;
  constexpr int kKept = 2;
  const Product& p = in.p;
  const uint8_t* row = p.x.row(place.slice, place.token);
  const uint32_t chunks = in.padded_k / 16;
  Chunk kept[kKept];
#pragma unroll
  for (int i = 0; i < kKept; ++i)
    kept[i] = load_chunk<kDtype>(row, threadIdx.x + i * blockDim.x, p.k);
  const auto for_each_chunk = [&](auto prepare, auto body) {
#pragma unroll
    for (int i = 0; i < kKept; ++i) body(threadIdx.x + i * blockDim.x, kept[i]);
#pragma unroll 1
    for (uint32_t chunk = threadIdx.x + kKept * blockDim.x; chunk < chunks; chunk += blockDim.x)
      body(chunk, prepare(chunk, load_chunk<kDtype>(row, chunk, p.k)));
  };

  float norm_factor = 1;
  const auto as_it_is = [](uint32_t, const Chunk& x) { return x; };
  const auto normed = [&](uint32_t chunk, const Chunk& x) {
    return kNormed
               ? normalize(p.norm, x, norm_factor, load_chunk<kDtype>(p.norm.weight, chunk, p.k))
               : x;
  };
  if constexpr (kNormed) {
    float squares = 0;
    for_each_chunk(as_it_is, [&](uint32_t, const Chunk& x) { squares += sum_of_squares(x); });
    const BlockNorm norm(p.norm, p.k, blockDim.x / kWarpSize);
    norm.add(squares, threadIdx.x / kWarpSize);
    __syncthreads();
    norm_factor = norm.factor();
#pragma unroll
    for (int i = 0; i < kKept; ++i) kept[i] = normed(threadIdx.x + i * blockDim.x, kept[i]);
  }

  uint4* out = reinterpret_cast<uint4*>(in.x + int64_t(place.to) * in.padded_k);
  float scale = 1;
  if constexpr (kDtype == Dtype::e4m3) {
    for_each_chunk(as_it_is, [&](uint32_t chunk, const Chunk& x) {
      if (chunk < chunks) out[chunk] = x.chunk(0);
    });
  } else {
    uint32_t bits = __float_as_uint(0x1p-100f);  // a row of zeros still gets a finite factor
    for_each_chunk(
        normed, [&](uint32_t, const Chunk& x) { bits = max(bits, x.template largest_bits<16>()); });
    const float largest = __uint_as_float(largest_in_token(bits)), factor = 448 / largest;
    for_each_chunk(normed, [&](uint32_t chunk, const Chunk& x) {
      if (chunk < chunks) out[chunk] = round_to_e4m3(x, factor);
    });
    scale = largest / 448;
  }
  if (threadIdx.x == 0)
    in.x_factors[place.to] = scale * p.x.global_scale.at(place.slice, place.token);
}

// The scale byte of a token's largest block.
template <Dtype kDtype>
FP4_DEVICE uint32_t top_of_token(const Product& p, const TokenPlace& place, float global_scale) {
  if constexpr (kDtype == Dtype::e2m1) {
    return largest_in_token(largest_scale(p.x.scales.row(place.slice, place.token),
                                          p.x.scales.layout, p.k / kPiece, threadIdx.x,
                                          kMxfp4Threads));
  } else {
    const uint8_t* row = p.x.row(place.slice, place.token);
    uint32_t largest = 0;
#pragma unroll 2
    for (int k = threadIdx.x * kPiece; k < p.k; k += kMxfp4Threads * kPiece)
      largest = max(largest, FloatPiece<kDtype>(row, k, p.k).largest_bits());
    return choose_scale<kMxfp4>(default_rule(kMxfp4), largest_in_token(largest), global_scale);
  }
}

// Times 2^-112, a bfloat16 has the bits of an E5M2 at the bottom of its exponent.
FP4_DEVICE void round_to_e5m2(const FloatPiece<Dtype::bfloat16>& x, uint32_t top,
                              uint32_t (&fours)[kPiece / 4]) {
  using Tables = RowTables<kMxfp4>;
  // Scaled first, a block of any size can be rounded.
  const uint32_t scale = Mxfp4Rounder(largest_pair<kPiece / 2>(x.words)).scale(),
                 drop = top - scale;
  const Pair factor =
      drop > Tables::kLargestDrop ? 0 : power_of_two_pair(Tables::kTopLog2 - 112 - int(drop));
  const Mxfp4Rounder round(power_of_two_pair(2));
  const auto upper_bytes = [&](Pair pair) {
    const Pair codes = round(multiply_pairs(pair, power_of_two_pair(127 - scale)));
    return select_bits(kPairSigns, pair, multiply_pairs(codes, factor) << 3);
  };
#pragma unroll
  for (int i = 0; i < kPiece / 4; ++i)
    fours[i] = permute_bytes(upper_bytes(x.words[2 * i]), upper_bytes(x.words[2 * i + 1]), 0x7531);
}

// A lane takes whole blocks, as it needs their scales.
template <Dtype kDtype, bool kRounded>
FP4_DEVICE void widen_mxfp4_token(const Parameters& in, const TokenPlace& place) {
  const Product& p = in.p;
  const float global_scale = p.x.global_scale.at(place.slice, place.token);
  const uint32_t top = top_of_token<kDtype>(p, place, global_scale);
  if (threadIdx.x == 0) in.x_factors[place.to] = RowTables<kMxfp4>::factor(top) * global_scale;
  const PackedRow row(p.x, place.slice, place.token);
  for (int k = threadIdx.x * kPiece; k < in.padded_k; k += kMxfp4Threads * kPiece) {
    uint32_t fours[kPiece / 4];
    if constexpr (kRounded) {
      round_to_e5m2(FloatPiece<kDtype>(row.codes, k, p.k), top, fours);
    } else {
      PackedPiece piece;
      if constexpr (kDtype == Dtype::e2m1) {
        piece = load_packed_piece(row, PieceOffsets<kMxfp4>(p.x, k, p.k));
      } else {
        piece = quantize_piece<kMxfp4>(FloatPiece<kDtype>(row.codes, k, p.k), default_rule(kMxfp4),
                                       global_scale);
      }
      const BlockTable table = RowTables<kMxfp4>::table(top - piece.scales);
#pragma unroll
      for (int word = 0; word < 4; ++word)
        table.unpack(piece.words[word], fours[2 * word], fours[2 * word + 1]);
    }
    store_interleaved<kMxfp4Threads>(fours,
                                     in.x + int64_t(place.to) * in.padded_k + (k & -kWgmmaStageK));
  }
}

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
