// Unpacks weights in memory order, for x that is not permuted along k. To match wgmma's fragment
// layout, lane t of a quad must pick byte t from every word of codes.
#pragma once

#include "cuda/sm90/ring.cuh"
#include "cuda/sm90/scales.cuh"

namespace fp4::cuda::sm90 {

class MemoryOrderCodes {
 public:
  // All four pieces would take too many registers, so each is loaded in its turn.
  FP4_DEVICE void load(uint32_t codes) { codes_ = codes; }

  template <Format kFormat, Dtype kType, int kBatch>
  FP4_DEVICE void decode(const PieceScales<kFormat, kType>& own_scales, int first_step,
                         uint32_t (&a)[kBatch][4]) const {
#pragma unroll
    for (int j = 0; j < kBatch; j += 2) {
      const int piece = (first_step + j) / 2;
      PieceScales<kFormat, kType> scales = own_scales;
#pragma unroll
      for (Pair& pair : scales.pairs) pair = __shfl_sync(kAllLanes, pair, piece, 4);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const uint4 v = load_codes(codes_, row, piece);
        const int byte = threadIdx.x % 4;
        decode_bytes<kType>(v.x, v.y, byte, scales.of_word(row, 0), a[j][row], a[j][2 + row]);
        decode_bytes<kType>(v.z, v.w, byte, scales.of_word(row, 2), a[j + 1][row],
                            a[j + 1][2 + row]);
      }
    }
  }

 private:
  uint32_t codes_;
};

}  // namespace fp4::cuda::sm90
