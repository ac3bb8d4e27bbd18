// The `Math` policy of the kernels on the FP8 tensor cores.
#pragma once

#include "cuda/sm90/fp8_tables.cuh"
#include "cuda/sm90/main_loop.cuh"

namespace fp4::cuda::sm90 {

struct Fp8Arguments {
  ScaleSteps steps;
  const uint8_t* tops;  // [slices, n rounded up to 2], in the kernels' order of rows
};

// Those tensor cores keep only about 14 bits of an accumulator. So the main loop adds it to a
// float32 total every kInterval stages. With no interval it makes do with longer chains, in half
// the registers.
template <Format kFormat, Operands kTypes, int kInterval, class TileShape>
class Fp8Math {
 public:
  using S = TileShape;
  using Arguments = Fp8Arguments;
  static constexpr float kCorrection = 1;

  // Waits for the previous kernel.
  FP4_DEVICE Fp8Math(const Product& p, const Arguments& in, const Work& work)
      : stream_(p, in.steps, work) {
    wait_for_previous_kernel();
    stream_.request(work.first_stage);
    const uint32_t rows = round_up(uint32_t(p.n), 2), row = work.first_row + S::own_row();
    load_if<2>(row < rows, in.tops + (work.slice() * rows + row), tops_);
  }

  template <int kFragments>
  FP4_DEVICE void accumulate(const Work& work, RingReader<S>& ring, float (&sums)[kFragments][4]) {
    tables_ = RowTables<kFormat>(tops_);
    if constexpr (kInterval == 0 && !carries_fp8_chains({S::kRows, S::kTokens}, S::kGrouped)) {
      multiply_stages<kTypes, 2, false>(ring, work.first_stage, work.end_stage, *this, sums);
    } else if constexpr (kInterval == 0) {
      multiply_chains(work, ring, sums);
    } else {
      // Warpgroups pause at different times, so that the tensor cores always have work.
      int length = warp_uniform(kInterval >> threadIdx.x / kGroupThreads);
      for (int first = work.first_stage; first < work.end_stage;
           first += length, length = kInterval) {
        float short_sums[kFragments][4];
        multiply_stages<kTypes, 2, true>(ring, first, min(first + length, work.end_stage), *this,
                                         short_sums);
#pragma unroll
        for (int i = 0; i < 4 * kFragments; ++i) sums[i / 4][i % 4] += short_sums[i / 4][i % 4];
      }
    }
  }

  FP4_DEVICE void begin(int stage) {
#pragma unroll
    for (int row = 0; row < 2; ++row) scales_[row] = tables_.relative(row, stream_.bytes[row]);
    stream_.request(stage + 1);
  }
  FP4_DEVICE void load(uint32_t codes) { codes_.load(codes); }

  // One word of codes supplies one wgmma step.
  template <int kBatch>
  FP4_DEVICE void operator()(int first_step, uint32_t (&a)[kBatch][4]) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int j = 0, word = first_step; j < kBatch; ++j, ++word)
        tables_.table(scales_[row], scale_of_word<kFormat>(word))
            .unpack(codes_.word(row, word), a[j][row], a[j][2 + row]);
    }
  }

 private:
  // The total of the chains before the last is kept in bfloat16, whose rounding is small beside
  // that of the operands.
  template <int kFragments>
  FP4_DEVICE void multiply_chains(const Work& work, RingReader<S>& ring,
                                  float (&sums)[kFragments][4]) {
    constexpr int kStages = kLongestFp8Chain / kWgmmaStageK;
    __nv_bfloat162 totals[2 * kFragments] = {};
#pragma unroll 1
    for (int first = work.first_stage;; first += kStages) {
      const int end = min(first + kStages, work.end_stage);
      __builtin_assume(first < end);
      multiply_stages<kTypes, S::kFillsRegisters ? 1 : 2, true>(ring, first, end, *this, sums);
      if (end == work.end_stage) break;
#pragma unroll
      for (int i = 0; i < 2 * kFragments; ++i)
        totals[i] += __floats2bfloat162_rn(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
    }
    if (work.end_stage - work.first_stage <= kStages) return;
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i)
      sums[i / 4][i % 4] += i % 2 ? __high2float(totals[i / 2]) : __low2float(totals[i / 2]);
  }

  ScaleStream<kFormat, S> stream_;
  uint32_t tops_ = 0;
  RowTables<kFormat> tables_;
  uint32_t scales_[2];
  OwnPieces codes_;
};

// For precision="fp8".
template <Format kFormat, class S>
using LossyMath =
    Fp8Math<kFormat, kFormat == Format::nvfp4 ? Operands::e4m3_e4m3 : Operands::e5m2_e4m3, 0, S>;

}  // namespace fp4::cuda::sm90
