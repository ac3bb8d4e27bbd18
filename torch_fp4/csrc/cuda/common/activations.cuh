// Converts every kind of x to bfloat16 with no loss. A packed FP4, quantised or FP8 value fits in
// one bfloat16. A float16 value is the sum of two bfloat16 values, called its parts, and a float32
// value is the sum of three. A kernel multiplies each part in turn. With NVFP4, float16 x stays as
// it is.
#pragma once

#include "cuda/common/encode.cuh"
#include "cuda/common/launch.cuh"

namespace fp4::cuda {

// Part number `part` of element i: what remains after subtracting the earlier parts. The upper half
// of the result is the bfloat16.
template <Dtype kDtype, int kElements>
FP4_DEVICE uint32_t bfloat16_part(const FloatPiece<kDtype, kElements>& x, int i, int part) {
  // A fourth part, all zeros, serves kernels that want a power of two.
  constexpr int kParts = kDtype == Dtype::float32 ? 4 : kDtype == Dtype::float16 ? 2 : 1;
  float rest = x[i];
#pragma unroll
  for (int taken = 1; taken < kParts; ++taken) {
    if (taken <= part) rest -= __uint_as_float(__float_as_uint(rest) & 0xFFFF0000);
  }
  return __float_as_uint(rest);
}

// Eight bfloat16 elements.
FP4_DEVICE uint4 to_word_order(uint4 x) {
  return {permute_bytes(x.x, x.z, 0x5410), permute_bytes(x.x, x.z, 0x7632),
          permute_bytes(x.y, x.w, 0x5410), permute_bytes(x.y, x.w, 0x7632)};
}

FP4_DEVICE uint4 to_memory_order(const Pair* v) {
  return {permute_bytes(v[0], v[1], 0x5410), permute_bytes(v[2], v[3], 0x5410),
          permute_bytes(v[0], v[1], 0x7632), permute_bytes(v[2], v[3], 0x7632)};
}

template <Dtype kDtype, int kElements>
FP4_DEVICE void to_word_order(const FloatPiece<kDtype, kElements>& x, int part,
                              Pair (&pairs)[kElements / 2]) {
#pragma unroll
  for (int pair = 0; pair < kElements / 2; ++pair) {
    if constexpr (kDtype == Dtype::bfloat16) {
      const uint4 eight = to_word_order(x.chunk(pair / 4));
      pairs[pair] = (&eight.x)[pair % 4];
    } else {
      const int i = pair / 4 * 8 + pair % 4;
      pairs[pair] = permute_bytes(bfloat16_part(x, i, part), bfloat16_part(x, i + 4, part), 0x7632);
    }
  }
}

template <Format kFormat>
FP4_DEVICE void to_word_order(const PackedPiece& x, Pair (&pairs)[kPiece / 2]) {
  const Pair scales = decode_scales<kFormat, 0>(x.scales);
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    Pair* out = pairs + 4 * word;
    decode_word(x.words[word], power_of_two_pair(kCodeDeficitLog2), out);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      out[i] = multiply_pairs(out[i], broadcast_half(scales, scale_of_word<kFormat>(word)));
  }
}

// Loads one part of the piece of a token that starts at `first_k`, in decode_word's order. The
// global scale is not applied.
template <Format kFormat, Source kSource>
FP4_DEVICE void load_activations(const Product& p, int64_t slice, int64_t token, int64_t first_k,
                                 int part, Pair (&pairs)[kPiece / 2]) {
  const uint8_t* row = p.x.data + slice * p.x.slice_stride + token * p.x.row_stride;
  if constexpr (is_direct(kSource)) {
    to_word_order(FloatPiece<Dtype::bfloat16>(row, first_k, p.k), 0, pairs);
  } else if constexpr (kSource == Source::rounded) {
    FloatPiece<Dtype::bfloat16> x(row, first_k, p.k);
    const Mxfp4Rounder round(largest_pair<x.kWords>(x.words));
#pragma unroll
    for (Pair& pair : x.words) pair = round(pair);
    to_word_order(x, 0, pairs);
  } else if constexpr (kSource == Source::quantized) {
    const float global_scale = p.x.global_scale.at(slice, token);
    PackedPiece piece;
    with_float_piece(p.x.dtype, row, first_k, p.k, [&](const auto& x) {
      piece = quantize_piece<kFormat>(x, default_rule(kFormat), global_scale);
    });
    to_word_order<kFormat>(piece, pairs);
  } else if constexpr (kSource == Source::narrow) {
    if (p.x.dtype == Dtype::e2m1) {
      const PieceOffsets<kFormat> at(p.x, first_k, p.k);
      to_word_order<kFormat>(load_packed_piece(PackedRow(p.x, slice, token), at), pairs);
    } else {
      to_word_order(FloatPiece<Dtype::e4m3>(row, first_k, p.k), 0, pairs);
    }
  } else if (p.x.dtype == Dtype::float16) {
    to_word_order(FloatPiece<Dtype::float16>(row, first_k, p.k), part, pairs);
  } else {
    to_word_order(FloatPiece<Dtype::float32>(row, first_k, p.k), part, pairs);
  }
}

// Interleaves the words of a quad's four lanes: word i of all four becomes the i-th 16 bytes at
// `to`.
template <int kBlockThreads, int kWords>
FP4_DEVICE void store_interleaved(const uint32_t (&words)[kWords], uint8_t* to) {
  __shared__ uint4 chunks[kBlockThreads / 4][kWords + 1];  // padded against bank conflicts
  const int quad = threadIdx.x / 4, member = threadIdx.x % 4;
  const uint32_t quad_lanes = 15u << 4 * quad % kWarpSize;
#pragma unroll
  for (int i = 0; i < kWords; ++i) (&chunks[quad][i].x)[member] = words[i];
  __syncwarp(quad_lanes);
#pragma unroll
  for (int i = 0; i < kWords; i += 4)
    reinterpret_cast<uint4*>(to)[i + member] = chunks[quad][i + member];
  __syncwarp(quad_lanes);
}

// Calls `body` with the product's format and source as compile-time constants.
template <class Body>
void with_format_and_source(const Product& p, Body body) {
  const Source source = source_of(p);
  if (source == Source::rounded)
    return body(Constant<Format::mxfp4>(), Constant<Source::rounded>());
  if (source == Source::float16)
    return body(Constant<Format::nvfp4>(), Constant<Source::float16>());
  with_format(p.format, [&](auto format) {
    with_constant<Source::bfloat16, Source::narrow, Source::quantized, Source::wide>(
        source, [&](auto constant) { body(format, constant); });
  });
}

}  // namespace fp4::cuda
