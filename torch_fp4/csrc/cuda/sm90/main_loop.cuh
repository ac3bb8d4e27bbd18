// The main loop of a consumer warpgroup. For each pipeline stage, it unpacks 64 weight rows in
// registers and multiplies them with all the tile's tokens.
#pragma once

#include "cuda/sm90/ring.cuh"
#include "cuda/sm90/scales.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace fp4::cuda::sm90 {

// Multiplies this team's stages in [first, end). With kOverwrite, the accumulators start from zero.
// `decoder` unpacks the weights: `begin(i)` starts stage i, `load(codes)` reads its codes, and
// calling it fills the A fragments of kBatch wgmma steps.
template <Operands kTypes, int kBatch, bool kOverwrite, class S, class Decoder, int kFragments>
FP4_DEVICE void multiply_stages(RingReader<S>& ring, int first, int end, Decoder& decoder,
                                float (&sums)[kFragments][4]) {
  constexpr int kSteps = 4 * S::kTokenBoxes;
  static_assert(kSteps >= 2 * kBatch, "one batch is decoded while the one before it multiplies");
  // FP8 stages are so short that a warp must not wait for shared memory.
  constexpr bool kLoadsAhead = S::kTokenBoxes == 1;
  // With only two pipeline stages, a team waits for its wgmmas at the end of each stage, so that
  // the producer can refill that buffer in time.
  constexpr bool kDrains = S::kStages == 2 * S::kTeams;
  uint32_t ticket = 0, next_ticket, next_stage;
  const auto load_next = [&] {
    next_stage = ring.acquire(next_ticket);
    decoder.load(next_stage + ring.own_codes);
  };
  if (kLoadsAhead) load_next();
#pragma unroll 1
  for (int i = first; i < end; i += S::kTeams) {
    decoder.begin(i);
    if (!kLoadsAhead) load_next();
    const uint32_t stage = next_stage, previous = ticket;
    ticket = next_ticket;
    const auto multiply_steps = [&](int first_step, int end_step) {
#pragma unroll
      for (int step = first_step; step < end_step; step += kBatch) {
        uint32_t a[kBatch][4];
        decoder(step, a);
        if (kLoadsAhead && step + kBatch == kSteps && i + S::kTeams < end) load_next();
        begin_wgmmas();
#pragma unroll
        for (int j = 0; j < kBatch; ++j) {
          const uint32_t offset = (step + j) / 4 * S::kTokenBoxSize + (step + j) % 4 * 32;
          wgmma<kTypes>(sums, a[j], describe_tokens(stage, offset),
                        !kOverwrite || step + j > 0 || i > first);
        }
        commit_wgmmas();
        wait_for_wgmmas<1>();
        if (!kDrains && step == 0) ring.release(previous, i > first);
      }
    };
    multiply_steps(0, kSteps / 2);
    if constexpr (S::kHalvesLastStage) {
      static_assert(!kDrains, "the stage is released after the loop");
      if (decoder.is_half_stage(i)) break;
    }
    multiply_steps(kSteps / 2, kSteps);
    if (kDrains) wait_for_wgmmas<0>(), ring.release(ticket, true);
  }
  wait_for_wgmmas<0>();
  pin(sums);
  if (!kDrains) ring.release(ticket, first < end);
}

// Unpacks four wgmma steps at a time where registers allow it. ptxas keeps each loop's last batch
// in registers throughout the kernel. So in a grouped kernel, which has several loops, only the one
// most likely to run gets four.
template <class S>
constexpr int batch_for(int fragments) {
  const int likeliest = S::kGrouped && S::kTokens <= 64 ? S::kStripTokens / 8 : S::kFragments;
  const int needed = S::kGrouped || (S::kReadsAllPieces && S::kTeams == 1) ? 96 : 80;
  return fragments == likeliest && S::kConsumerRegisters - 4 * fragments >= needed ? 4 : 2;
}

// The `Math` policy of the kernels that unpack FP4 to bfloat16 or float16. They differ in `Codes`,
// which loads and unpacks a lane's part of a stage.
template <Format kFormat, Dtype kType, class TileShape, class Codes>
class UnpackingMath {
 public:
  using S = TileShape;
  using Arguments = ScaleSteps;
  static constexpr float kCorrection = kSumCorrection<kFormat>;

  // Waits for the previous kernel.
  FP4_DEVICE UnpackingMath(const Product& p, const ScaleSteps& steps, const Work& work)
      : k_(p.k), stream_(p, steps, work) {
    wait_for_previous_kernel();
    stream_.request(work.first_stage + S::team());
  }

  template <int kFragments>
  FP4_DEVICE void accumulate(const Work& work, RingReader<S>& ring, float (&sums)[kFragments][4]) {
    constexpr Operands kTypes = kType == Dtype::float16 ? Operands::float16 : Operands::bfloat16;
    multiply_stages<kTypes, batch_for<S>(kFragments), false>(ring, work.first_stage + S::team(),
                                                             work.end_stage, *this, sums);
  }

  FP4_DEVICE void begin(int stage) {
    scales_ = PieceScales<kFormat, kType>(stream_.bytes);
    stream_.request(stage + S::kTeams);
  }
  FP4_DEVICE bool is_half_stage(int stage) const { return S::is_half_stage(stage, k_); }
  FP4_DEVICE void load(uint32_t codes) { codes_.load(codes); }
  template <int kBatch>
  FP4_DEVICE void operator()(int first_step, uint32_t (&a)[kBatch][4]) const {
    codes_.decode(scales_, first_step, a);
  }

 private:
  int k_;
  ScaleStream<kFormat, S> stream_;
  PieceScales<kFormat, kType> scales_;
  Codes codes_;
};

}  // namespace fp4::cuda::sm90
