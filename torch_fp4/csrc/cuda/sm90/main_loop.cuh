// What a consumer warpgroup does: it decodes 64 weight rows in registers, stage by stage, and
// multiplies them with all the tile's tokens.
#pragma once

#include "cuda/sm90/ring.cuh"
#include "cuda/sm90/scales.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace fp4::cuda::sm90 {

// Multiplies this team's stages from `first` to before `end`, whose first scales are requested.
// `make_decoder(scale bytes)` gives an object whose call `(codes, step, a)` fills the fragments
// of kBatch steps. With kOverwrite the sums start afresh.
template <Tokens kType, int kBatch, bool kOverwrite, class S, class Scales, class MakeDecoder,
          int kFragments>
FP4_DEVICE void multiply_stages(RingReader<S>& ring, Scales& scales, int first, int end,
                                MakeDecoder make_decoder, float (&sums)[kFragments][4]) {
  constexpr int kSteps = 4 * S::kTokenBoxes;
  uint32_t ticket = 0;
  static_assert(kSteps >= 2 * kBatch, "one batch is decoded while the one before it multiplies");
#pragma unroll 1
  for (int i = first; i < end; i += S::kTeams) {
    auto decode = make_decoder(scales.bytes);
    scales.request(i + S::kTeams);
    const uint32_t previous = ticket, stage = ring.acquire(ticket);
#pragma unroll
    for (int step = 0; step < kSteps; step += kBatch) {
      uint32_t a[kBatch][4];
      decode(stage + ring.own_codes, step, a);
      begin_wgmmas();
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const uint32_t offset = (step + j) / 4 * S::kTokenBoxSize + (step + j) % 4 * 32;
        wgmma<kType>(sums, a[j], describe_tokens(stage, offset),
                     !kOverwrite || step + j > 0 || i > first);
      }
      commit_wgmmas();
      wait_for_wgmmas<1>();
      if (step == 0) ring.release(previous, i > first);
    }
  }
  wait_for_wgmmas<0>();
  pin(sums);
  ring.release(ticket, first < end);
}

// Both bfloat16 kernels; they differ in their decoder.
template <Format kFormat, class TileShape, template <Format> class Decoder>
class Bfloat16Math {
 public:
  using S = TileShape;
  using Scales = ScaleStream<kFormat, S>;
  struct Arguments {};
  static constexpr float kCorrection = kSumCorrection<kFormat>;

  template <int kFragments>
  static FP4_DEVICE void accumulate(const Product&, const Arguments&, const Work& work,
                                    RingReader<S>& ring, Scales& scales,
                                    float (&sums)[kFragments][4]) {
    // The assembler holds each loop's last batch in registers throughout the kernel.
    constexpr bool kIsUsual =
        kFragments == S::kFragments ? !S::kGrouped || S::kTokens > 64 : kFragments == 2;
    constexpr int kBatch =
        kIsUsual && S::kConsumerRegisters - 4 * kFragments >= (S::kGrouped ? 96 : 80) ? 4 : 2;
    multiply_stages<Tokens::bfloat16, kBatch, false>(
        ring, scales, work.first_stage + S::team(), work.end_stage,
        [](const uint32_t (&bytes)[2]) { return Decoder<kFormat>(bytes); }, sums);
  }
};

}  // namespace fp4::cuda::sm90
