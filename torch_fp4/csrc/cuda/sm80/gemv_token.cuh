// How the gemv kernel's lanes come by their pieces of x.
#pragma once

#include "cuda/common/activations.cuh"
#include "cuda/common/norm.cuh"

namespace fp4::cuda {

// A bfloat16 token under a bfloat16 norm. Of the warps that share a stretch of k, the first
// kGemvNormWarps normalise it, and hand it to all through shared memory.
class NormedToken {
  using Values = Eight<Dtype::bfloat16>;
  static constexpr int kEights = kPiece / 8 / kGemvNormWarps;

 public:
  // Shared memory has a line for each word of a piece, padded against bank conflicts.
  static constexpr int line_length(int k_split) { return k_split * kWarpSize + 2; }
  static constexpr int length(int k_split) { return 4 * line_length(k_split); }

  // The first blocks fetch it for all.
  static FP4_DEVICE void prefetch_weight(const Product& p) {
    const uint32_t byte = 64 * (blockIdx.x * threads_in_block() + thread_in_block());
    prefetch_to_l2_if(byte < 2 * uint32_t(p.k), p.norm.weight + byte);
  }

  // The whole block calls it. Loads return in order, so `load_others` comes after the token's.
  template <class LoadOthers>
  static FP4_DEVICE void write(const Product& p, uint4* shared, LoadOthers load_others) {
    const bool works = threadIdx.z < kGemvNormWarps;
    const BlockNorm norm(p.norm, uint32_t(p.k), kGemvNormWarps * blockDim.y);
    Values x[kEights], weight[kEights];
    if (works) {
      load(p.x.data, p.k, x), load(p.norm.weight, p.k, weight);
      load_others();
      float squares = 0;
#pragma unroll
      for (const Values& eight : x) squares += sum_of_squares(eight);
      norm.add(squares, threadIdx.z * blockDim.y + threadIdx.y);
    } else {
      load_others();
    }
    __syncthreads();
    if (works) {
      const float factor = norm.factor();
#pragma unroll
      for (int i = 0; i < kEights; ++i)
        shared[threadIdx.x % 4 * line_length(blockDim.y) + own_eight(i) / 4] =
            to_word_order(normalize(p.norm, x[i], factor, weight[i]).chunk(0));
    }
    __syncthreads();
  }

  // In decode_word's order.
  static FP4_DEVICE void read(const uint4* shared, Pair (&pairs)[kPiece / 2]) {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const uint4 v =
          shared[word * line_length(blockDim.y) + threadIdx.y * kWarpSize + threadIdx.x];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[4 * word + i] = (&v.x)[i];
    }
  }

 private:
  static FP4_DEVICE uint32_t own_eight(int i) {
    return (4 * threadIdx.y + kEights * threadIdx.z + i) * kWarpSize + threadIdx.x;
  }

  static FP4_DEVICE void load(const uint8_t* row, uint32_t k, Values (&eights)[kEights]) {
#pragma unroll
    for (int i = 0; i < kEights; ++i)
      eights[i].set_chunk(0, load_or_zeros(8 * own_eight(i) < k, row + 16 * own_eight(i)));
  }
};

// A lane's piece of the token.
template <Format kFormat, Source kSource>
class Token {
  // NVFP4 and FP8 values all fit in float16, to which Blackwell converts codes in hardware.
  static constexpr bool kIsFloat16 = FP4_NATIVE_E2M1 && kFormat == Format::nvfp4 &&
                                     (kSource == Source::narrow || kSource == Source::quantized);

 public:
  static constexpr int kParts = kSource == Source::wide ? 2 : 1;
  static constexpr float kCorrection = kIsFloat16 ? 1 : kSumCorrection<kFormat>;

  FP4_DEVICE Token(const Product& p, int slice, int first_k) {
    if constexpr (is_direct(kSource)) {
      const uint8_t* piece = p.x.data + slice * p.x.slice_stride + 2 * first_k;
      const auto load_chunk = [&](int byte) {
        return first_k < p.k ? load<uint4>(piece + byte) : uint4{};
      };
      to_word_order(load_staggered(load_chunk), 0, pairs_[0]);
    } else {
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        load_activations<kFormat, kSource>(p, slice, 0, first_k, part, pairs_[part]);
    }
    if constexpr (kIsFloat16) to_float16_in_memory_order(pairs_[0]);
  }

  FP4_DEVICE explicit Token(const uint4* shared) { NormedToken::read(shared, pairs_[0]); }

  FP4_DEVICE void multiply(const PackedPiece (&rows)[2], float (&sums)[kParts][4]) const {
    if constexpr (kIsFloat16) {
      multiply_piece_in_float16(rows, pairs_[0], sums[0]);
    } else {
      multiply_piece<kFormat, operand_type(kSource)>(rows, pairs_, sums);
    }
  }

 private:
  Pair pairs_[kParts][kPiece / 2];
};

}  // namespace fp4::cuda
