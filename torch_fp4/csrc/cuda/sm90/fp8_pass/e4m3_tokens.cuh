// Writes a float or FP8 token as E4M3. A float one is normalised if asked, scaled and rounded.
#pragma once

#include "cuda/common/norm.cuh"
#include "cuda/sm90/fp8_pass/parameters.cuh"

namespace fp4::cuda::sm90::fp8_pass {

// The 16 elements that make one chunk of the result: four from each piece of a stage.
template <Dtype kDtype>
FP4_DEVICE FloatPiece<kDtype, 16> load_chunk(const uint8_t* row, uint32_t chunk, uint32_t k) {
  constexpr int kWords = bits_per_element(kDtype) / 8;
  struct alignas(4 * kWords) Four {
    uint32_t words[kWords];
  };
  FloatPiece<kDtype, 16> x;
#pragma unroll
  for (uint32_t piece = 0; piece < 4; ++piece) {
    const uint32_t first = chunk / 8 * kWgmmaStageK + piece * kPiece + chunk % 8 * 4;
    const Four four = first < k ? load<Four>(row + first * kWords) : Four{};
#pragma unroll
    for (int i = 0; i < kWords; ++i) x.words[piece * kWords + i] = four.words[i];
  }
  return x;
}

template <Dtype kDtype>
FP4_DEVICE uint4 round_to_e4m3(const FloatPiece<kDtype, 16>& x, float factor) {
  const auto two = [&](int i) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({x[i] * factor, x[i + 1] * factor}, __NV_SATFINITE, __NV_E4M3);
  };
  const auto four = [&](int i) { return permute_bytes(two(i), two(i + 2), 0x5410); };
  return {four(0), four(4), four(8), four(12)};
}

// A thread keeps its first chunks in registers, and reads those of a longer row again.
template <Dtype kDtype, bool kNormed>
FP4_DEVICE void narrow_token(const Parameters& in, const TokenPlace& place) {
  using Chunk = FloatPiece<kDtype, 16>;
  constexpr int kKept = 2;
  const Product& p = in.p;
  const uint8_t* row = p.x.row(place.slice, place.token);
  const uint32_t chunks = in.padded_k / 16;
  Chunk kept[kKept];
#pragma unroll
  for (int i = 0; i < kKept; ++i)
    kept[i] = load_chunk<kDtype>(row, threadIdx.x + i * blockDim.x, p.k);
  const auto for_each_chunk = [&](auto prepare, auto body) {
#pragma unroll
    for (int i = 0; i < kKept; ++i) body(threadIdx.x + i * blockDim.x, kept[i]);
#pragma unroll 1
    for (uint32_t chunk = threadIdx.x + kKept * blockDim.x; chunk < chunks; chunk += blockDim.x)
      body(chunk, prepare(chunk, load_chunk<kDtype>(row, chunk, p.k)));
  };

  float norm_factor = 1;
  const auto as_it_is = [](uint32_t, const Chunk& x) { return x; };
  const auto normed = [&](uint32_t chunk, const Chunk& x) {
    return kNormed
               ? normalize(p.norm, x, norm_factor, load_chunk<kDtype>(p.norm.weight, chunk, p.k))
               : x;
  };
  if constexpr (kNormed) {
    float squares = 0;
    for_each_chunk(as_it_is, [&](uint32_t, const Chunk& x) { squares += sum_of_squares(x); });
    const BlockNorm norm(p.norm, p.k, blockDim.x / kWarpSize);
    norm.add(squares, threadIdx.x / kWarpSize);
    __syncthreads();
    norm_factor = norm.factor();
#pragma unroll
    for (int i = 0; i < kKept; ++i) kept[i] = normed(threadIdx.x + i * blockDim.x, kept[i]);
  }

  uint4* out = reinterpret_cast<uint4*>(in.x + int64_t(place.to) * in.padded_k);
  float scale = 1;
  if constexpr (kDtype == Dtype::e4m3) {
    for_each_chunk(as_it_is, [&](uint32_t chunk, const Chunk& x) {
      if (chunk < chunks) out[chunk] = x.chunk(0);
    });
  } else {
    uint32_t bits = __float_as_uint(0x1p-100f);  // a row of zeros still gets a finite factor
    for_each_chunk(
        normed, [&](uint32_t, const Chunk& x) { bits = max(bits, x.template largest_bits<16>()); });
    const float largest = __uint_as_float(largest_in_token(bits)), factor = 448 / largest;
    for_each_chunk(normed, [&](uint32_t chunk, const Chunk& x) {
      if (chunk < chunks) out[chunk] = round_to_e4m3(x, factor);
    });
    scale = largest / 448;
  }
  if (threadIdx.x == 0)
    in.x_factors[place.to] = scale * p.x.global_scale.at(place.slice, place.token);
}

}  // namespace fp4::cuda::sm90::fp8_pass
