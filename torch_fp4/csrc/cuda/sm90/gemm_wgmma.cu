// Weights decoded to bfloat16 in registers, times bfloat16 tokens that TMA copies as they are.
// With few tokens decoding and memory are the limit; from about 128 on, the tensor cores.
//
// x keeps its order, so a lane must decode byte t of every word of its rows. The scales bypass
// the ring, whose copies would need aligned rows: each lane of a quad loads and converts a
// quarter of them, one span ahead, and shuffles hand them round.
#include "cuda/common/decode.cuh"
#include "cuda/kernels.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace fp4::cuda {
namespace sm90 {
namespace {

// A span is two stages, of which each lane of a quad holds the scales for 64 of k.
constexpr int kLaneK = 2 * kWgmmaStageK / 4;

template <Format kFormat>
class SpanScales {
 public:
  static constexpr int kCount = kLaneK / block_size(kFormat);

  // Starts the loads. Past the end of k the scales read as zeros, never as padding.
  FP4_DEVICE void request(const Product& p, const uint8_t* const (&rows)[2], int first_stage,
                          bool word_aligned) {
    const ScaleLayout layout = p.w.scales.layout;
    const int column = (2 * first_stage + threadIdx.x % 4) * kCount;
    const int present = int(p.k) / block_size(kFormat) - column;
    const int offset = int(scale_column_offset(layout, column));
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint8_t* start = rows[row] + offset;
      if constexpr (kFormat == Format::mxfp4) {
        raw_[row][0] = present > 0 ? load<uint8_t>(start) : 0;
        raw_[row][1] = present > 1 ? load<uint8_t>(start + scale_column_offset(layout, 1)) : 0;
      } else if (word_aligned) {
        raw_[row][0] = present > 0 ? load<uint32_t>(start) : 0;
      } else {
        raw_[row][0] = 0;
#pragma unroll
        for (int i = 0; i < kCount; ++i) raw_[row][0] |= i < present ? load<uint8_t>(start + i) << 8 * i : 0;
      }
    }
  }

  // Turns the requested bytes into the current scales.
  FP4_DEVICE void convert() {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t bytes =
          kFormat == Format::mxfp4 ? permute_bytes(raw_[row][0], raw_[row][1], 0x40) : raw_[row][0];
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i) pairs_[row][i] = decode_scales<kFormat>(bytes, i);
    }
  }

  // The scale of the 16 elements `step` in the first or second stage of the span.
  FP4_DEVICE Pair get(int row, int stage, int step) const {
    const int scale = step % 4 * 16 / block_size(kFormat);
    Pair pair;
    // Not volatile, so that the steps which share a pair share the shuffle.
    asm("shfl.sync.idx.b32 %0, %1, %2, 0x1C1F, -1;"
        : "=r"(pair)
        : "r"(pairs_[row][scale / 2]), "r"(2 * stage + step / 4));
    return broadcast_half(pair, scale % 2);
  }

 private:
  uint32_t raw_[2][kFormat == Format::mxfp4 ? 2 : 1];
  Pair pairs_[2][kCount / 2];
};

template <Format kFormat, int kRows, int kTokens>
class Bfloat16Math {
 public:
  using S = Shape<Kernel::wgmma, kRows, kTokens>;
  struct Arguments {
    bool word_aligned_scales;
  };
  static constexpr float kCorrection = kSumCorrection<kFormat>;

  FP4_DEVICE Bfloat16Math(const Product& p, const Work& work) : p_(p), work_(work) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int index = min(work.first_row + own_tile_row() + row, int(p.n) - 1);
      scale_rows_[row] = p.w.scales.row(work.slice, index);
      prefetch_scales<kFormat>(p, scale_rows_[row], work);
    }
  }

  FP4_DEVICE void accumulate(const Arguments& arguments, Ring<S>& ring, float (&sums)[kTokens / 8][4]) const {
    SpanScales<kFormat> scales;
    scales.request(p_, scale_rows_, work_.first_stage, arguments.word_aligned_scales);
    for (int i = 0; i < work_.end_stage - work_.first_stage; ++i) {
      if (i % 2 == 0) {
        scales.convert();
        scales.request(p_, scale_rows_, work_.first_stage + i + 2, arguments.word_aligned_scales);
      }
      const uint32_t stage = ring.acquire();
      // One batch is decoded while the one before it multiplies.
#pragma unroll
      for (int first = 0; first < kSteps; first += kBatch) {
        uint32_t a[kBatch][4];
#pragma unroll
        for (int j = 0; j < kBatch; j += 2) decode_piece(stage, first + j, scales, i % 2, a + j);
        begin_wgmmas();
#pragma unroll
        for (int j = 0; j < kBatch; ++j) {
          const int step = first + j;
          const uint32_t offset = step / 4 * S::kTokenBoxSize + step % 4 * 32;
          wgmma<Tokens::bfloat16>(sums, a[j], describe_tokens(stage, offset), true);
        }
        commit_wgmmas();
        wait_for_wgmmas<1>();
        if (first == 0 && i > 0) ring.release(1);
      }
    }
    wait_for_wgmmas<0>();
    pin(sums);
    ring.release(0);
  }

 private:
  static constexpr int kSteps = kWgmmaStageK / 16;
  // Steps per batch: four where the registers allow it.
  static constexpr int kBatch = S::kConsumerRegisters - kTokens / 2 >= 80 ? 4 : 2;

  // The fragments of the two steps from `step` on.
  static FP4_DEVICE void decode_piece(uint32_t stage, int step, const SpanScales<kFormat>& scales,
                                      int stage_in_span, uint32_t (*a)[4]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint4 codes = load_shared(stage + own_piece_offset<S>(row, step / 2));
      decode_bytes(codes.x, codes.y, threadIdx.x % 4, scales.get(row, stage_in_span, step),
                   a[0][row], a[0][2 + row]);
      decode_bytes(codes.z, codes.w, threadIdx.x % 4, scales.get(row, stage_in_span, step + 1),
                   a[1][row], a[1][2 + row]);
    }
  }

  const Product& p_;
  Work work_;
  const uint8_t* scale_rows_[2];
};

}  // namespace
}  // namespace sm90

void launch_wgmma(const Product& p, const Plan& plan, Scratch& scratch, const Queue& queue) {
  const Product wide = plan.x_pass ? widen_x(p, scratch, queue) : p;
  const auto& scales = p.w.scales;
  const bool word_aligned = (reinterpret_cast<uintptr_t>(scales.data) | scales.slice_stride |
                             scales.row_stride | p.k / block_size(p.format)) % 4 == 0;
  with_format(p.format, [&](auto format) {
    with_tile<kWgmmaTiles>(plan.tile, [&](auto index) {
      constexpr Tile kTile = kWgmmaTiles[index()];
      sm90::launch_pipeline<sm90::Bfloat16Math<decltype(format)::value, kTile.rows, kTile.tokens>>(
          wide, 2 * p.k, bfloat16_parts(p), plan, {word_aligned}, queue);
    });
  });
}

}  // namespace fp4::cuda
