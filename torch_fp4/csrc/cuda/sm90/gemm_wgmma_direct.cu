// Weights decoded to bfloat16 in registers, times bfloat16 tokens that TMA copies as they are.
// For many tokens, where the tensor cores are the limit and a pass over x would cost more than
// the slower decoder does: x keeps its order, so a lane must pick byte t from every word.
#include "cuda/kernels.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace fp4::cuda {
namespace sm90 {
namespace {

class MemoryOrderCodes {
 public:
  // All four pieces would take too many registers, so each is loaded in its turn.
  FP4_DEVICE void load(uint32_t codes) { codes_ = codes; }

  template <Format kFormat, int kBatch>
  FP4_DEVICE void decode(const PieceScales<kFormat>& own_scales, int first_step,
                         uint32_t (&a)[kBatch][4]) const {
#pragma unroll
    for (int j = 0; j < kBatch; j += 2) {
      const int piece = (first_step + j) / 2;
      PieceScales<kFormat> scales = own_scales;
#pragma unroll
      for (Pair& pair : scales.pairs) pair = __shfl_sync(kAllLanes, pair, piece, 4);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const uint4 v = load_codes(codes_, row, piece);
        const int byte = threadIdx.x % 4;
        decode_bytes(v.x, v.y, byte, scales.of_word(row, 0), a[j][row], a[j][2 + row]);
        decode_bytes(v.z, v.w, byte, scales.of_word(row, 2), a[j + 1][row], a[j + 1][2 + row]);
      }
    }
  }

 private:
  uint32_t codes_;
};

}  // namespace
}  // namespace sm90

void launch_wgmma_direct(const Product& p, const Plan& plan, const Queue& queue) {
  using namespace sm90;
  launch_bfloat16<Kernel::wgmma_direct, kWgmmaDirectTiles, kWgmmaDirectGroupedTiles,
                  MemoryOrderCodes>(p, {p.x, p.m, 2 * p.k}, plan, queue);
}

}  // namespace fp4::cuda
