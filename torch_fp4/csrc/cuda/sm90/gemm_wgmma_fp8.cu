// MXFP4 weights times MXFP4 or FP8 tokens on the FP8 tensor cores, which are the limit.
//
// An MXFP4 value is exact in E5M2 once its scale is taken relative to the largest in its row. A
// first pass finds those largest scales, moves them into the global scales, and writes x in the
// order of k that lets a lane decode whole blocks. The FP8 tensor cores keep only some 14 bits of
// a running sum, so the main loop adds their sums into float32 at short intervals.
#include "cuda/common/pieces.cuh"
#include "cuda/kernels.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace fp4::cuda {
namespace sm90 {
namespace {

// The largest scale of a row becomes 2^13, so 6 stays finite; 0.5 is normal down to 2^-13.
constexpr int kTopScaleLog2 = 13;
constexpr int kLargestDrop = 26;

// The eight magnitudes of one block as E5M2 bytes, for prmt to look up.
class BlockTable {
 public:
  // `drop` is how many binades the block's scale lies below the row's largest.
  FP4_DEVICE explicit BlockTable(uint32_t drop) {
    const uint32_t shift = 4 * (kTopScaleLog2 - drop);
    low_ = drop > kLargestDrop ? 0 : 0x3E3C3800 + shift * 0x01010100;
    high_ = drop > kLargestDrop ? 0 : 0x46444240 + shift * 0x01010101;
  }

  // The first and the last four codes of a word.
  FP4_DEVICE void decode(uint32_t word, uint32_t& first, uint32_t& last) const {
    const uint32_t magnitudes = word & 0x77777777, even = word << 4;
    first = select_bits(0x80808080, permute_bytes(even, word, 0x5140), permute_bytes(low_, high_, magnitudes));
    last = select_bits(0x80808080, permute_bytes(even, word, 0x7362), permute_bytes(low_, high_, magnitudes >> 16));
  }

 private:
  uint32_t low_, high_;
};

// Scratch memory that the first pass fills.
struct Prepared {
  uint8_t* x;        // [slices, m, k rounded up to a stage]
  float* x_factors;  // [slices, m]
  float* w_factors;  // [slices, n]
  uint8_t* w_tops;   // [slices, n]: the largest scale bytes
};

constexpr int kPrepareWarps = 4;
constexpr int kSegmentK = 2048;  // a warp's share of a row of x

FP4_DEVICE uint32_t largest_scale(const Product& p, const Operand& operand, int slice, int row) {
  const uint8_t* scales = operand.scales.row(slice, row);
  uint32_t largest = 0;
#pragma unroll 4
  for (int column = threadIdx.x; column < p.k / kPiece; column += kWarpSize)
    largest = max(largest, load<uint8_t>(scales + scale_column_offset(operand.scales.layout, column)));
  return __reduce_max_sync(kAllLanes, largest);
}

// A NaN scale is the largest, and so reaches all that depends on its row.
FP4_DEVICE float row_factor(uint32_t top, float global_scale) {
  return decode_e8m0(top) / (1 << kTopScaleLog2) * global_scale;
}

// In step j of a stage, lane t of a quad multiplies word j of block t: its first four codes with
// bytes 4t on of the step's 32, and its last four with bytes 16 + 4t on.
FP4_DEVICE void prepare_tokens(const Product& p, const Prepared& out, int slice, int token, int segment) {
  const bool packed = p.x.dtype == Dtype::e2m1;
  const int64_t index = slice * p.m + token, padded_k = round_up(p.k, kWgmmaStageK);
  const uint32_t top = packed ? largest_scale(p, p.x, slice, token) : 127 + kTopScaleLog2;
  if (segment == 0 && threadIdx.x == 0) out.x_factors[index] = row_factor(top, p.x.global_scale.at(slice, token));
  const PackedRow row(p.x, slice, token);
  const int step = threadIdx.x % 4;
#pragma unroll
  for (int round = 0; round < kSegmentK; round += 8 * kWgmmaStageK) {
    const int stage_k = segment * kSegmentK + round + threadIdx.x / 4 * kWgmmaStageK;
    uint32_t first[4] = {}, last[4] = {};
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const uint32_t k = stage_k + block * kPiece + step * 8;
      if (k >= p.k) continue;
      if (packed) {
        const uint32_t scale = load<uint8_t>(row.scales + scale_column_offset(p.x.scales.layout, k / kPiece));
        BlockTable(top - scale).decode(load<uint32_t>(row.codes + k / 2), first[block], last[block]);
      } else {
        const uint2 bytes = load<uint2>(row.codes + k);
        first[block] = bytes.x, last[block] = bytes.y;
      }
    }
    if (stage_k < p.k) {
      uint4* to = reinterpret_cast<uint4*>(out.x + index * padded_k + stage_k + step * 32);
      to[0] = {first[0], first[1], first[2], first[3]};
      to[1] = {last[0], last[1], last[2], last[3]};
    }
  }
}

// A warp takes one weight row, or one segment of a token.
__global__ void __launch_bounds__(kPrepareWarps* kWarpSize)
    prepare_kernel(const __grid_constant__ Product p, Prepared out, uint32_t segments) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const uint32_t m = p.m, n = p.n, weight_rows = p.slices * n;
  const uint32_t job = blockIdx.x * kPrepareWarps + threadIdx.y;
  if (job < weight_rows) {
    const uint32_t top = largest_scale(p, p.w, job / n, job % n);
    if (threadIdx.x == 0) {
      out.w_tops[job] = top;
      out.w_factors[job] = row_factor(top, p.w.global_scale.at(job / n, job % n));
    }
  } else if (const uint32_t token = (job - weight_rows) / segments; token < p.slices * m) {
    prepare_tokens(p, out, token / m, token % m, (job - weight_rows) % segments);
  }
}

template <Tokens kType, int kRows, int kTokens>
class Fp8Math {
 public:
  using S = Shape<Kernel::wgmma_fp8, kRows, kTokens>;
  struct Arguments {
    const uint8_t* w_tops;
    int interval;
  };
  static constexpr float kCorrection = 1;

  FP4_DEVICE Fp8Math(const Product& p, const Work& work) : p_(p), work_(work) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      scale_rows_[row] = p.w.scales.row(work.slice, own_row(row));
      prefetch_scales<Format::mxfp4>(p, scale_rows_[row], work);
    }
  }

  FP4_DEVICE void accumulate(const Arguments& arguments, Ring<S>& ring, float (&sums)[kTokens / 8][4]) const {
    const uint8_t* slice_tops = arguments.w_tops + work_.slice * p_.n;
    const uint32_t tops[2] = {load<uint8_t>(slice_tops + own_row(0)), load<uint8_t>(slice_tops + own_row(1))};
    uint32_t scales[2];
    request_scales(work_.first_stage, scales);
    for (int first = work_.first_stage; first < work_.end_stage; first += arguments.interval) {
      float short_sums[kTokens / 8][4];
#pragma unroll 1
      for (int i = first; i < min(first + arguments.interval, work_.end_stage); ++i) {
        const BlockTable tables[2] = {BlockTable(tops[0] - scales[0]), BlockTable(tops[1] - scales[1])};
        request_scales(i + 1, scales);
        const uint32_t stage = ring.acquire();
        const uint4 codes[2] = {load_shared(stage + own_piece_offset<S>(0, threadIdx.x % 4)),
                                load_shared(stage + own_piece_offset<S>(1, threadIdx.x % 4))};
#pragma unroll
        for (int step = 0; step < 4; step += kBatch) {
          uint32_t a[kBatch][4];
#pragma unroll
          for (int j = 0; j < 2 * kBatch; ++j)
            tables[j % 2].decode((&codes[j % 2].x)[step + j / 2], a[j / 2][j % 2], a[j / 2][2 + j % 2]);
          begin_wgmmas();
#pragma unroll
          for (int j = 0; j < kBatch; ++j)
            wgmma<kType>(short_sums, a[j], describe_tokens(stage, 32 * (step + j)), step + j > 0 || i > first);
          commit_wgmmas();
          wait_for_wgmmas<1>();
          if (step == 0 && i > first) ring.release(1);
        }
      }
      wait_for_wgmmas<0>();
      pin(short_sums);
      ring.release(0);
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) sums[i / 4][i % 4] += short_sums[i / 4][i % 4];
    }
  }

 private:
  static constexpr int kBatch = S::kConsumerRegisters - kTokens >= 56 ? 2 : 1;

  FP4_DEVICE int own_row(int row) const { return min(work_.first_row + own_tile_row() + row, int(p_.n) - 1); }

  // Past the end of k the codes are zeros, and any scale of the row will do.
  FP4_DEVICE void request_scales(int stage, uint32_t (&scales)[2]) const {
    const int column = min(4 * stage + int(threadIdx.x % 4), int(p_.k) / kPiece - 1);
    const int offset = int(scale_column_offset(p_.w.scales.layout, column));
    scales[0] = load<uint8_t>(scale_rows_[0] + offset);
    scales[1] = load<uint8_t>(scale_rows_[1] + offset);
  }

  const Product& p_;
  Work work_;
  const uint8_t* scale_rows_[2];
};

// The same product with x quantised into scratch memory.
Product pack_x(const Product& p, Scratch& scratch, const Queue& queue) {
  const int64_t rows = p.slices * p.m, columns = p.k / block_size(p.format);
  auto* codes = static_cast<uint8_t*>(scratch.allocate(rows * (p.k / 2 + columns)));
  uint8_t* scales = codes + rows * p.k / 2;
  launch_quantize({p.format, default_rule(p.format), p.slices, p.m, p.k, p.x, codes,
                   {scales, ScaleLayout::row, p.m * columns, columns}}, queue);
  Product packed = p;
  packed.quantize_x = false;
  packed.x = {codes, Dtype::e2m1, CodeLayout::row, p.m * p.k / 2, p.k / 2,
              {scales, ScaleLayout::row, p.m * columns, columns}, p.x.global_scale};
  return packed;
}

Prepared prepare(const Product& p, Scratch& scratch, const Queue& queue) {
  const int64_t tokens = p.slices * p.m, rows = p.slices * p.n;
  const int64_t x_bytes = tokens * round_up(p.k, kWgmmaStageK);
  Prepared out;
  out.x = static_cast<uint8_t*>(scratch.allocate(x_bytes + sizeof(float) * (tokens + rows) + rows));
  out.x_factors = reinterpret_cast<float*>(out.x + x_bytes);
  out.w_factors = out.x_factors + tokens;
  out.w_tops = reinterpret_cast<uint8_t*>(out.w_factors + rows);
  const int64_t segments = ceil_div(p.k, kSegmentK);
  launch<prepare_kernel>(queue, {dim3(ceil_div(rows + tokens * segments, kPrepareWarps)), {kWarpSize, kPrepareWarps}},
                         p, out, uint32_t(segments));
  return out;
}

}  // namespace
}  // namespace sm90

void launch_wgmma_fp8(const Product& p, const Plan& plan, Scratch& scratch, const Queue& queue) {
  using namespace sm90;
  const Prepared prepared = prepare(p.quantize_x ? pack_x(p, scratch, queue) : p, scratch, queue);
  const int64_t padded_k = round_up(p.k, kWgmmaStageK);
  Product ready = p;
  ready.x = {prepared.x, Dtype::e4m3, CodeLayout::row, p.m * padded_k, padded_k, {}, {prepared.x_factors, p.m, 1}};
  ready.w.global_scale = {prepared.w_factors, p.n, 1};
  const int interval = g_knob[4] ? g_knob[4] : 4;
  with_tile<kWgmmaFp8Tiles>(plan.tile, [&](auto index) {
    constexpr Tile kTile = kWgmmaFp8Tiles[index()];
    if (p.x.dtype == Dtype::e4m3) {
      launch_pipeline<Fp8Math<Tokens::e4m3, kTile.rows, kTile.tokens>>(ready, padded_k, 1, plan, {prepared.w_tops, interval}, queue);
    } else {
      launch_pipeline<Fp8Math<Tokens::e5m2, kTile.rows, kTile.tokens>>(ready, padded_k, 1, plan, {prepared.w_tops, interval}, queue);
    }
  });
}

}  // namespace fp4::cuda
