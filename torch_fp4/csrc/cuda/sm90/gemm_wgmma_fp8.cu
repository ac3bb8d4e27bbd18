// MXFP4 weights times MXFP4 or FP8 x, on Hopper's FP8 tensor cores.
//
// Shapes: dense GEMMs with k a multiple of 32. It is meant for many tokens.
// Layout: an MXFP4 value is exact in E5M2 once its scale is taken relative to the largest in its
//   row. A first pass finds those largest scales and folds them into the global scales. For each
//   block of the weight it writes a drop: how many binades its scale lies below the largest. It
//   also writes x as FP8, with k permuted so that a lane can unpack whole blocks.
// Work split: see pipeline.cuh.
// Limit: the FP8 tensor cores.
//
// Those tensor cores keep only about 14 bits of an accumulator, so the main loop adds it to a
// float32 total at short intervals.
#include "cuda/common/activations.cuh"
#include "cuda/kernels.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace fp4::cuda {
namespace sm90 {
namespace {

constexpr Format kMxfp4 = Format::mxfp4;

// The largest scale of a row becomes 2^13, so 6 stays finite; 0.5 is normal down to 2^-13.
constexpr int kTopScaleLog2 = 13;
constexpr int kLargestDrop = 26;

// The eight magnitudes of one block as E5M2 bytes, for prmt to look up.
class BlockTable {
 public:
  BlockTable() = default;
  // `drop` is how many binades the block's scale lies below the row's largest. Beyond kLargestDrop
  // the block becomes zeros.
  FP4_DEVICE explicit BlockTable(uint32_t drop) {
    constexpr uint32_t kLowBinade = 0x04040400, kHighBinade = 0x04040404;
    low_ = drop > kLargestDrop ? 0 : 0x3E3C3800 + kTopScaleLog2 * kLowBinade - drop * kLowBinade;
    high_ = drop > kLargestDrop ? 0 : 0x46444240 + kTopScaleLog2 * kHighBinade - drop * kHighBinade;
  }

  // The first and the last four codes of a word.
  FP4_DEVICE void decode(uint32_t word, uint32_t& first, uint32_t& last) const {
    const uint32_t magnitudes = word & 0x77777777, even = word << 4;
    first = select_bits(0x80808080, permute_bytes(even, word, 0x5140),
                        permute_bytes(low_, high_, magnitudes));
    last = select_bits(0x80808080, permute_bytes(even, word, 0x7362),
                       permute_bytes(low_, high_, magnitudes >> 16));
  }

 private:
  uint32_t low_, high_;
};

// Every block's drop as a byte, in [slices, stages, rows, 4], so that a tile's drops for one stage
// are contiguous.
struct Drops {
  uint32_t* words;
  int stages, rows;  // rows are padded to whole blocks of the first pass

  FP4_DEVICE uint32_t* at(int slice, int stage, int row) const {
    return words + (int64_t(slice) * stages + stage) * rows + row;
  }

  BoxSource in_boxes(int64_t slices, int box_bytes) const {
    const int64_t bytes = 4ll * rows;
    const Operand operand = {reinterpret_cast<uint8_t*>(words), Dtype::e4m3, CodeLayout::row,
                             stages * bytes, bytes};
    return make_box_source(operand, {slices, stages, bytes}, 1, box_bytes, false);
  }
};

// Scratch memory that the first pass fills.
struct Prepared {
  uint8_t* x;        // [slices, m, k rounded up to a stage]
  float* x_factors;  // [slices, m]
  float* w_factors;  // [slices, n]
  Drops drops;
};

constexpr int kPassWarps = 4;
constexpr int kPassThreads = kPassWarps * kWarpSize;
constexpr int kPassRows = kPassThreads / 8;

// The largest of every `step`-th scale of a row, from `first` on.
FP4_DEVICE uint32_t largest_scale(const Product& p, const Operand& operand, int slice, int row,
                                  int first, int step) {
  const uint8_t* scales = operand.scales.row(slice, row);
  uint32_t largest = 0;
#pragma unroll 8
  for (int column = first; column < p.k / kPiece; column += step)
    largest =
        max(largest, load<uint8_t>(scales + scale_column_offset(operand.scales.layout, column)));
  return largest;
}

// A NaN scale is the largest, and so reaches all that depends on its row.
FP4_DEVICE float row_factor(uint32_t top, float global_scale) {
  return decode_e8m0(top) / (1 << kTopScaleLog2) * global_scale;
}

// Eight lanes to a row. Padding rows repeat the last one, and blocks past the end count as zeros.
FP4_DEVICE void prepare_weight_rows(const Product& p, const Prepared& out, uint32_t first_row) {
  const uint32_t slice = first_row / out.drops.rows,
                 padded_row = first_row % out.drops.rows + threadIdx.x / 8;
  const int row = min(padded_row, uint32_t(p.n) - 1), member = threadIdx.x % 8;
  uint32_t top = largest_scale(p, p.w, slice, row, member, 8);
#pragma unroll
  for (int lanes = 1; lanes < 8; lanes *= 2) top = max(top, __shfl_xor_sync(kAllLanes, top, lanes));
  if (member == 0 && padded_row < p.n)
    out.w_factors[slice * p.n + row] = row_factor(top, p.w.global_scale.at(slice, row));
#pragma unroll 1
  for (int stage = member; stage < out.drops.stages; stage += 8) {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0, block = 4 * stage; i < 4; ++i, ++block)
      word |= (block < p.k / kPiece ? top - load<uint8_t>(&p.w.scales.at(slice, row, block)) : 0xFF)
              << 8 * i;
    *out.drops.at(slice, stage, padded_row) = word;
  }
}

FP4_DEVICE uint32_t largest_in_block(uint32_t value) {
  __shared__ uint32_t of_warp[kPassWarps];
  of_warp[threadIdx.x / kWarpSize] = __reduce_max_sync(kAllLanes, value);
  __syncthreads();
  return __reduce_max_sync(kAllLanes, of_warp[threadIdx.x % kPassWarps]);
}

// The scale byte of a token's largest block.
template <Dtype kDtype>
FP4_DEVICE uint32_t top_of_token(const Product& p, int slice, int token, float global_scale) {
  if constexpr (kDtype == Dtype::e4m3) {
    return 127 + kTopScaleLog2;
  } else if constexpr (kDtype == Dtype::e2m1) {
    return largest_in_block(largest_scale(p, p.x, slice, token, threadIdx.x, kPassThreads));
  } else {
    uint32_t largest = 0;
#pragma unroll 2
    for (int k = threadIdx.x * kPiece; k < p.k; k += kPassThreads * kPiece)
      largest = max(largest, FloatPiece<kDtype>(p.x.row(slice, token), k, p.k).largest_bits());
    return choose_scale<kMxfp4>(default_rule(kMxfp4), largest_in_block(largest), global_scale);
  }
}

// Times 2^-112, a bfloat16 has the bits of an E5M2 at the bottom of its exponent.
FP4_DEVICE void round_to_e5m2(const FloatPiece<Dtype::bfloat16>& x, uint32_t top,
                              uint32_t (&fours)[kPiece / 4]) {
  // Scaled first, a block of any size can be rounded.
  const uint32_t scale = Mxfp4Rounder(largest_pair<kPiece / 2>(x.words)).scale(),
                 drop = top - scale;
  const Pair factor = drop > kLargestDrop ? 0 : power_of_two_pair(kTopScaleLog2 - 112 - int(drop));
  const Mxfp4Rounder round(power_of_two_pair(2));
  const auto upper_bytes = [&](Pair pair) {
    const Pair codes = round(multiply_pairs(pair, power_of_two_pair(127 - scale)));
    return select_bits(kPairSigns, pair, multiply_pairs(codes, factor) << 3);
  };
#pragma unroll
  for (int i = 0; i < kPiece / 4; ++i)
    fours[i] = permute_bytes(upper_bytes(x.words[2 * i]), upper_bytes(x.words[2 * i + 1]), 0x7531);
}

// In step j of a stage, lane t of a quad multiplies word j of piece t: its first four codes with
// bytes 4t on of the step's 32, and its last four with bytes 16 + 4t on. So chunk i of a stage's
// 16-byte chunks gets the i-th four elements of each piece.
template <Dtype kDtype, bool kRounded>
FP4_DEVICE void prepare_token(const Product& p, const Prepared& out, uint32_t index) {
  const int slice = index / uint32_t(p.m), token = index % uint32_t(p.m);
  const float global_scale = p.x.global_scale.at(slice, token);
  const uint32_t top = top_of_token<kDtype>(p, slice, token, global_scale);
  if (threadIdx.x == 0) out.x_factors[index] = row_factor(top, global_scale);
  const int padded_k = round_up(p.k, kWgmmaStageK);
  for (int k = threadIdx.x * kPiece; k < padded_k; k += kPassThreads * kPiece) {
    uint32_t fours[kPiece / 4];
    if constexpr (kDtype == Dtype::e4m3) {
      const FloatPiece<kDtype> x(p.x.row(slice, token), k, p.k);
#pragma unroll
      for (int i = 0; i < x.kWords; ++i) fours[i] = x.words[i];
    } else if constexpr (kRounded) {
      round_to_e5m2(FloatPiece<kDtype>(p.x.row(slice, token), k, p.k), top, fours);
    } else {
      PackedPiece piece;
      if constexpr (kDtype == Dtype::e2m1) {
        piece = load_packed_piece(PackedRow(p.x, slice, token), PieceOffsets<kMxfp4>(p.x, k, p.k));
      } else {
        piece = quantize_piece<kMxfp4>(FloatPiece<kDtype>(p.x.row(slice, token), k, p.k),
                                       default_rule(kMxfp4), global_scale);
      }
      const BlockTable table(top - piece.scales);
#pragma unroll
      for (int word = 0; word < 4; ++word)
        table.decode(piece.words[word], fours[2 * word], fours[2 * word + 1]);
    }
    store_interleaved<kPassThreads>(fours, out.x + int64_t(index) * padded_k + (k & -kWgmmaStageK));
  }
}

// A block takes one token, or a few weight rows.
template <Dtype kDtype, bool kRounded = false>
__global__ void __launch_bounds__(kPassThreads, kRounded || bits_per_element(kDtype) <= 8 ? 12 : 8)
    prepare_kernel(const __grid_constant__ Product p, Prepared out, uint32_t weight_blocks) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (blockIdx.x < weight_blocks) {
    prepare_weight_rows(p, out, blockIdx.x * kPassRows);
  } else {
    prepare_token<kDtype, kRounded>(p, out, blockIdx.x - weight_blocks);
  }
}

Prepared prepare(const Product& p, Scratch& scratch, const Queue& queue) {
  const int64_t tokens = p.slices * p.m, stages = ceil_div(p.k, kWgmmaStageK),
                rows = round_up(p.n, kPassRows);
  const int64_t x_bytes = tokens * stages * kWgmmaStageK, words = p.slices * stages * rows;
  Prepared out;
  out.x = static_cast<uint8_t*>(scratch.allocate(x_bytes + 4 * (words + tokens + p.slices * p.n)));
  out.drops = {reinterpret_cast<uint32_t*>(out.x + x_bytes), int(stages), int(rows)};
  out.x_factors = reinterpret_cast<float*>(out.drops.words + words);
  out.w_factors = out.x_factors + tokens;
  const uint32_t weight_blocks = p.slices * rows / kPassRows;
  const Grid grid = {dim3(weight_blocks + tokens), kPassThreads};
  if (source_of(p) == Source::rounded) {
    launch<prepare_kernel<Dtype::bfloat16, true>>(queue, grid, p, out, weight_blocks);
    return out;
  }
  with_constant<Dtype::bfloat16, Dtype::float16, Dtype::float32, Dtype::e4m3, Dtype::e2m1>(
      p.x.dtype,
      [&](auto dtype) { launch<prepare_kernel<dtype()>>(queue, grid, p, out, weight_blocks); });
  return out;
}

class TableDecoder {
 public:
  // The distance from a lane's codes to its drops.
  FP4_DEVICE explicit TableDecoder(uint32_t to_drops) : to_drops_(to_drops) {}

  FP4_DEVICE void load(uint32_t codes) {
#pragma unroll
    for (int row = 0; row < 2; ++row)
      drops_[row] = load_shared_bytes<1>(codes + to_drops_ + 4 * row);
    codes_.load(codes);
  }

  FP4_DEVICE void begin(int) {
    tables_[0] = BlockTable(drops_[0]), tables_[1] = BlockTable(drops_[1]);
  }

  // One word of codes supplies one wgmma step.
  template <int kBatch>
  FP4_DEVICE void operator()(int first_step, uint32_t (&a)[kBatch][4]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int j = 0; j < kBatch; ++j)
        tables_[row].decode(codes_.word(row, first_step + j), a[j][row], a[j][2 + row]);
    }
  }

 private:
  uint32_t to_drops_, drops_[2];
  BlockTable tables_[2];
  OwnPieces codes_;
};

template <Tokens kType, class TileShape>
class Fp8Math {
 public:
  using S = TileShape;
  using Arguments = BoxSource;  // of the drops
  static constexpr float kCorrection = 1;

  FP4_DEVICE Fp8Math(const Product&, const Arguments&, const Work&) { wait_for_previous_kernel(); }

  FP4_DEVICE void accumulate(const Work& work, RingReader<S>& ring,
                             float (&sums)[S::kTokens / 8][4]) const {
    // Stages between additions in float32. The relative error is then 3.5e-4 for E4M3 tokens, and
    // at most that for MXFP4 ones, whose products have fewer bits to lose.
    constexpr int kInterval = kType == Tokens::e4m3 ? 4 : 8;
    TableDecoder decoder(materialize(offsetof(typename S::Stage, scales) + 4 * S::own_row() +
                                     threadIdx.x % 4 - ring.own_codes));
    // Warpgroups pause at different times, so that the tensor cores always have work.
    int length = warp_uniform(kInterval >> threadIdx.x / kGroupThreads);
    for (int first = work.first_stage; first < work.end_stage;
         first += length, length = kInterval) {
      float short_sums[S::kTokens / 8][4];
      multiply_stages<kType, 2, true>(ring, first, min(first + length, work.end_stage), decoder,
                                      short_sums);
#pragma unroll
      for (int i = 0; i < S::kTokens / 2; ++i) sums[i / 4][i % 4] += short_sums[i / 4][i % 4];
    }
  }
};

}  // namespace
}  // namespace sm90

void launch_wgmma_fp8(const Product& p, const Plan& plan, Scratch& scratch, const Queue& queue) {
  using namespace sm90;
  const Prepared prepared = prepare(p, scratch, queue);
  const int64_t padded_k = round_up(p.k, kWgmmaStageK);
  const TokenRows x = {
      {prepared.x, Dtype::e4m3, CodeLayout::row, p.m * padded_k, padded_k}, p.m, padded_k};
  Product ready = p;
  ready.x.global_scale = {prepared.x_factors, p.m, 1};
  ready.w.global_scale = {prepared.w_factors, p.n, 1};
  with_tile<kWgmmaFp8Tiles>(plan.tile, [&](auto rows, auto tokens) {
    using S = Shape<Kernel::wgmma_fp8, rows(), tokens()>;
    const BoxSource drops = prepared.drops.in_boxes(p.slices, sizeof(S::Stage::scales));
    if (p.x.dtype == Dtype::e4m3) {
      launch_pipeline<Fp8Math<Tokens::e4m3, S>>(ready, x, plan, drops, queue);
    } else {
      launch_pipeline<Fp8Math<Tokens::e5m2, S>>(ready, x, plan, drops, queue);
    }
  });
}

}  // namespace fp4::cuda
