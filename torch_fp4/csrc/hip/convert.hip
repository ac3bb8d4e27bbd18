// The quantize and dequantize kernels. A thread quantises a piece (32 consecutive elements), or
// dequantises one word of eight codes.
#include "hip/common/encode.h"
#include "hip/kernels.h"

namespace fp4::hip {
namespace {

template <Format kFormat, bool kSearch>
__global__ void __launch_bounds__(kBlockThreads) quantize_kernel(Cells cells, Quantization q) {
  cells.with_mine([&](int64_t slice, int64_t row, int64_t piece) {
    const FloatPiece x = load_floats(q.x.dtype, q.x.row(slice, row), piece, q.k);
    const PackedPiece packed =
        quantize_piece<kFormat, kSearch>(x, q.rule, q.x.global_scale.at(slice, row));
    uint8_t* codes = q.codes + ((slice * q.rows + row) * q.k + piece * kPieceK) / 2;
    uint8_t* scales = &q.scales.at(slice, row, piece * (kPieceK / block_size(kFormat)));
    scales[0] = packed.scales;
    if constexpr (kFormat == Format::nvfp4) {
      if (!has_second_half(piece, q.k))
        return store(codes, Words2{packed.codes[0], packed.codes[1]});
      scales[1] = packed.scales >> 8;
    }
    store(codes, packed.codes);
  });
}

// The four codes in the low half of `codes`.
FP4_DEVICE Floats decode_four(uint32_t codes) {
#if defined(__gfx950__)
  const Floats2 first = codes_to_floats<0>(codes), second = codes_to_floats<1>(codes);
  return Floats{first[0], first[1], second[0], second[1]};
#else
  return Floats{decode_e2m1(codes), decode_e2m1(codes >> 4), decode_e2m1(codes >> 8),
                decode_e2m1(codes >> 12)};
#endif
}

template <Format kFormat>
__global__ void __launch_bounds__(kBlockThreads) dequantize_kernel(Cells cells, Dequantization d) {
  cells.with_mine([&](int64_t slice, int64_t row, int64_t word) {
    const int64_t first = word * kWordK;
    const uint32_t codes = load<uint32_t>(d.codes.row(slice, row) + first / 2);
    const uint8_t scale = d.codes.scales.at(slice, row, first / block_size(kFormat));
    const float factor = decode_scale(kFormat, scale) * d.codes.global_scale.at(slice, row);
    const int64_t index = (slice * d.rows + row) * d.k + first;
    store_floats<4>(d.out, d.out_dtype, index, decode_four(codes) * factor);
    store_floats<4>(d.out, d.out_dtype, index + 4, decode_four(codes >> 16) * factor);
  });
}

template <Format kFormat>
auto quantizer_for(Rule rule) {
  return rule == Rule::search ? quantize_kernel<kFormat, true> : quantize_kernel<kFormat, false>;
}

}  // namespace

void launch_quantize(const Quantization& q, hipStream_t stream) {
  if (q.scales.slice_stride != q.rows * (q.k / block_size(q.format))) {
    check(hipMemsetAsync(q.scales.data, 0, q.slices * q.scales.slice_stride, stream),
          "clear the scales' padding");
  }
  const Cells cells = {q.slices, q.rows, ceil_div(q.k, kPieceK)};
  launch_cells(q.format == Format::nvfp4 ? quantizer_for<Format::nvfp4>(q.rule)
                                         : quantizer_for<Format::mxfp4>(q.rule),
               cells, stream, q);
}

void launch_dequantize(const Dequantization& d, hipStream_t stream) {
  const Cells cells = {d.slices, d.rows, d.k / kWordK};
  launch_cells(d.format == Format::nvfp4 ? dequantize_kernel<Format::nvfp4>
                                         : dequantize_kernel<Format::mxfp4>,
               cells, stream, d);
}

}  // namespace fp4::hip
