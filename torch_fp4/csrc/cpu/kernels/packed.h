// Reading packed rows: out of their layouts, and from codes to floats.
#pragma once

#include "core/problem.h"
#include "cpu/kernels/vector.h"
#include "cpu/tables.h"

namespace fp4::cpu {

// Codes go in chunks of 16 bytes, which fill a segment and are adjacent in both code layouts.
constexpr int kChunkBytes = 16;
constexpr int kChunkElements = 32;

// Copies `bytes` of codes into row order. `source` is at the start of a chunk.
FP4_INLINE void gather_codes(CodeLayout layout, const uint8_t* source, int bytes, uint8_t* codes) {
  const int64_t step = code_column_offset(layout, kChunkBytes);
  for (; bytes >= kChunkBytes; bytes -= kChunkBytes, codes += kChunkBytes, source += step)
    memcpy(codes, source, kChunkBytes);
  if (bytes) memcpy(codes, source, kChunkBytes / 2);  // an odd NVFP4 block
}

// Copies `count` scales into row order. `source` is at a column that is a multiple of eight.
FP4_INLINE void gather_scales(ScaleLayout layout, const uint8_t* source, int count,
                              uint8_t* scales) {
  int block = 0;
  if (layout != ScaleLayout::aiter) {
    const int64_t step = scale_column_offset(layout, 4);
    for (; block + 4 <= count; block += 4, keep_scalar())
      memcpy(scales + block, source + block / 4 * step, 4);
  }
  for (; block < count; ++block, keep_scalar())
    scales[block] = source[scale_column_offset(layout, block)];
}

// Every code is exact in bfloat16, which is the upper half of a float32. So the codes are looked up
// as bytes, 16 to a segment, and only a shift or a mask is spent on each vector of floats.
template <class Isa>
class CodeVector {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;

 public:
  FP4_INLINE explicit CodeVector(Words codes)
      : even_(to_bfloat16(codes & 0x0F0F0F0F)), odd_(to_bfloat16(codes >> 4 & 0x0F0F0F0F)) {}

  // Lane j of a segment gets element 16 * half + 4 * j + i of that segment's chunk; i is below 4.
  FP4_INLINE Floats values(int half, int i) const {
    const Halves<Words>& nibbles = i % 2 ? odd_ : even_;
    const Words pairs = half ? nibbles.high : nibbles.low;
    return Floats(i / 2 ? pairs & 0xFFFF0000 : pairs << 16);
  }

 private:
  static FP4_INLINE Halves<Words> to_bfloat16(Words codes) {
    const Halves<Words> bytes = Isa::e2m1_to_bfloat16(codes);
    return Isa::template interleave<8>(bytes.low, bytes.high);
  }

  Halves<Words> even_, odd_;
};

}  // namespace fp4::cpu
