// Hopper's wgmma GEMM for FP8 weights and bfloat16 x. Weights are dequantised in registers.
//
// Shapes: one dense GEMM with k a multiple of 32, for the FP8 layers of mixed checkpoints.
// Layout: TMA copies both operands as they are. A lane reads 16 codes of a row at a time, and picks
//   out the four that wgmma's fragment gives it.
// Work split: see pipeline.cuh.
// Limit: memory bandwidth with few tokens, and then the tensor cores.
#include "cuda/common/fp8_weights.cuh"
#include "cuda/kernels.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace fp4::cuda {
namespace sm90 {
namespace {

static_assert(TileScales::kSide == kWgmmaStageK);

template <class TileShape>
class Fp8WeightMath {
 public:
  using S = TileShape;
  using Arguments = ScaleSteps;
  static constexpr float kCorrection = kFp8SumCorrection;

  // Waits for the previous kernel.
  FP4_DEVICE Fp8WeightMath(const Product& p, const ScaleSteps& steps, const Work& work)
      : has_tiles_(p.w_tile_scales.data),
        stream_(p, steps, work, p.w.scales.data),
        units_(p, work.first_row + S::own_row()) {
    const int first = work.first_stage + S::team();
    stream_.bytes[0] = stream_.bytes[1] = kUnitScale;
    wait_for_previous_kernel();
    stream_.request(first);
    units_.request(first, has_tiles_ && first < work.end_stage);
  }

  // The accumulators can be rescaled only while no wgmma is in flight. So with tile scales each
  // stage is a loop of its own, and the other warpgroups fill the gaps.
  FP4_DEVICE void accumulate(const Work& work, RingReader<S>& ring,
                             float (&sums)[S::kFragments][4]) {
#pragma unroll 1
    for (int first = work.first_stage + S::team(), end; first < work.end_stage; first = end) {
      end = has_tiles_ ? first + S::kTeams : work.end_stage;
      uint32_t block_scale;
      scale_sums(sums, units_.enter(block_scale));
      pin(sums);
      if (has_tiles_) stream_.bytes[0] = stream_.bytes[1] = block_scale;
      units_.request(end, end < work.end_stage);
      multiply_stages<Operands::bfloat16, 2, false>(ring, first, end, *this, sums);
    }
    scale_sums(sums, units_.unit());
  }

  FP4_DEVICE void begin(int stage) {
    scales_ = Scales(stream_.bytes);
    stream_.request(stage + S::kTeams);
  }
  FP4_DEVICE void load(uint32_t codes) { codes_ = codes; }

  // Two steps make a block of 32. The 128-byte swizzle shuffles a row's 16-byte chunks.
  FP4_DEVICE void operator()(int first_step, uint32_t (&a)[2][4]) const {
    const Pair scales = __shfl_sync(kAllLanes, scales_.pairs[0], first_step / 2, 4);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const uint4 v = load_shared((codes_ ^ 16 * (first_step + j ^ row)) + row * S::kCodeBytes);
        a[j][row] = decode_fp8_pair(v.x, v.y, threadIdx.x % 4, broadcast_half(scales, row));
        a[j][2 + row] = decode_fp8_pair(v.z, v.w, threadIdx.x % 4, broadcast_half(scales, row));
      }
    }
  }

 private:
  using Scales = PieceScales<Format::mxfp4, Dtype::bfloat16>;

  bool has_tiles_;
  ScaleStream<Format::mxfp4, S> stream_;
  TileUnits units_;
  Scales scales_;
  uint32_t codes_;
};

}  // namespace
}  // namespace sm90

void launch_wgmma_w8(const Product& p, const Plan& plan, const Queue& queue) {
  using namespace sm90;
  with_tile<kWgmmaW8Tiles>(plan.tile, [&](auto rows, auto tokens) {
    using S = Shape<Kernel::wgmma_w8, rows(), tokens()>;
    launch_pipeline<Fp8WeightMath<S>>(p, {p.x, p.m, 2 * p.k}, plan, ScaleSteps(p), queue);
  });
}

}  // namespace fp4::cuda
