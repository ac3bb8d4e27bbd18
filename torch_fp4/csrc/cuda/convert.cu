// The element-wise passes: quantize, dequantize, and x to bfloat16. Memory bandwidth is the limit.
#include "cuda/common/activations.cuh"
#include "cuda/common/epilogue.cuh"
#include "cuda/kernels.cuh"

namespace fp4::cuda {
namespace {

constexpr int kThreads = 128;

// Cuts the rows of all slices into cells, one for each thread.
struct Cells {
  int64_t slices, rows, per_row;

  // Calls `body(slice, row, cell)` for this thread's cells, once the inputs are ready.
  template <class Body>
  FP4_DEVICE void visit(Body body) const {
    let_next_kernel_start();
    wait_for_previous_kernel();
    const int64_t stride = int64_t(gridDim.x) * kThreads;
    for (int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x; i < slices * rows * per_row;
         i += stride) {
      const int64_t flat_row = i / per_row, slice = slices == 1 ? 0 : flat_row / rows;
      body(slice, flat_row - slice * rows, i - flat_row * per_row);
    }
  }

  Grid grid() const {
    return {dim3(std::min(ceil_div(slices * rows * per_row, kThreads), kMaxBlocks)), kThreads};
  }
};

template <Format kFormat, Dtype kDtype, bool kSearch>
__global__ void __launch_bounds__(kThreads)
    quantize_kernel(const __grid_constant__ Quantization q, Cells cells) {
  cells.visit([&](int64_t slice, int64_t row, int64_t cell) {
    const int64_t first_k = cell * kPiece;
    const PackedPiece piece =
        quantize_piece<kFormat, kSearch>(FloatPiece<kDtype>(q.x.row(slice, row), first_k, q.k),
                                         q.rule, q.x.global_scale.at(slice, row));
    uint8_t* codes = q.codes + ((slice * q.rows + row) * q.k + first_k) / 2;
    uint8_t* scales = &q.scales.at(slice, row, cell * kScalesPerPiece<kFormat>);
    const uint32_t* words = piece.words;
    if (kFormat == Format::mxfp4) {
      *reinterpret_cast<uint4*>(codes) = {words[0], words[1], words[2], words[3]};
      *scales = piece.scales;
    } else if (q.k % kPiece == 0) {
      *reinterpret_cast<uint4*>(codes) = {words[0], words[1], words[2], words[3]};
      *reinterpret_cast<uint16_t*>(scales) = piece.scales;
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (first_k + half * kPiece / 2 == q.k) break;
        reinterpret_cast<uint2*>(codes)[half] = {words[2 * half], words[2 * half + 1]};
        scales[half] = piece.scales >> 8 * half;
      }
    }
  });
}

// A thread takes one word from each of four pieces, so that a quad's stores are consecutive.
constexpr int kQuadK = 4 * kPiece;

template <Format kFormat, Dtype kDtype>
__global__ void __launch_bounds__(kThreads)
    dequantize_kernel(const __grid_constant__ Dequantization d, Cells cells) {
  cells.visit([&](int64_t slice, int64_t row, int64_t cell) {
    const int64_t first_k = (cell >> 2) * kQuadK + (cell & 3) * 8;
    const PackedRow source(d.codes, slice, row);
    const float global_scale = d.codes.global_scale.at(slice, row);
    uint32_t words[4];
    uint8_t scales[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const PieceOffsets<kFormat> at(d.codes, min(first_k + i * kPiece, d.k - 8), d.k);
      words[i] = load<uint32_t>(source.codes + at.codes);
      scales[i] = load<uint8_t>(source.scales + at.scales);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (first_k + i * kPiece >= d.k) break;
      const float scale = decode_scale(kFormat, scales[i]) * global_scale;
      Pair pairs[4];
      decode_word(words[i], power_of_two_pair(kCodeDeficitLog2), pairs);
      float v[8];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        v[j] = __uint_as_float(pairs[j] << 16) * scale;
        v[j + 4] = __uint_as_float(pairs[j] & 0xFFFF0000) * scale;
      }
      const int64_t word = ((slice * d.rows + row) * d.k + first_k + i * kPiece) >> 3;
      if constexpr (kDtype == Dtype::float32) {
        static_cast<float4*>(d.out)[2 * word] = {v[0], v[1], v[2], v[3]};
        static_cast<float4*>(d.out)[2 * word + 1] = {v[4], v[5], v[6], v[7]};
      } else {
        static_cast<uint4*>(d.out)[word] = {
            round_two<kDtype>(v[0], v[1]), round_two<kDtype>(v[2], v[3]),
            round_two<kDtype>(v[4], v[5]), round_two<kDtype>(v[6], v[7])};
      }
    }
  });
}

template <Format kFormat, Source kSource>
__global__ void __launch_bounds__(kThreads)
    widen_kernel(const __grid_constant__ Product p, Cells cells, uint4* out) {
  cells.visit([&](int64_t slice, int64_t token, int64_t cell) {
    const int64_t first_k = cell * kPiece;
#pragma unroll 1
    for (int part = 0; part < x_parts(p); ++part) {
      Pair pairs[kPiece / 2];
      load_activations<kFormat, kSource>(p, slice, token, first_k, part, pairs);
      uint4* piece = out + ((((part * cells.slices + slice) * p.m + token) * p.k + first_k) >> 3);
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        if (first_k + 8 * word == p.k) break;
        piece[word] = to_memory_order(pairs + 4 * word);
      }
    }
  });
}

// Calls `body` with the format and the float type as compile-time constants.
template <class Body>
void with_types(Format format, Dtype dtype, Body body) {
  with_format(format, [&](auto constant) {
    with_float_dtype(dtype, [&](auto type) { body(constant, type); });
  });
}

}  // namespace

void launch_quantize(const Quantization& q, const Queue& queue) {
  const int64_t columns = q.k / block_size(q.format);
  const int64_t padded =
      padded_scale_rows(q.scales.layout, q.rows) * padded_scale_columns(q.scales.layout, columns);
  if (padded != q.rows * columns)
    check(cudaMemsetAsync(q.scales.data, 0, q.slices * padded, queue.stream), "clear the padding");
  const Cells cells = {q.slices, q.rows, ceil_div(q.k, kPiece)};
  with_types(q.format, q.x.dtype, [&](auto format, auto dtype) {
    if (q.rule == Rule::search)
      return launch<quantize_kernel<format(), dtype(), true>>(queue, cells.grid(), q, cells);
    launch<quantize_kernel<format(), dtype(), false>>(queue, cells.grid(), q, cells);
  });
}

void launch_dequantize(const Dequantization& d, const Queue& queue) {
  const Cells cells = {d.slices, d.rows, 4 * ceil_div(d.k, kQuadK)};
  with_types(d.format, d.out_dtype, [&](auto format, auto dtype) {
    launch<dequantize_kernel<format(), dtype()>>(queue, cells.grid(), d, cells);
  });
}

Product widen_x(const Product& p, Scratch& scratch, const Queue& queue) {
  Product wide = p;
  wide.quantize_x = false;
  wide.x.dtype = Dtype::bfloat16;
  wide.x.row_stride = 2 * p.k;
  wide.x.slice_stride = p.m * wide.x.row_stride;
  void* data = scratch.allocate(x_parts(p) * p.slices * wide.x.slice_stride);
  wide.x.data = static_cast<const uint8_t*>(data);
  const Cells cells = {p.slices, p.m, ceil_div(p.k, kPiece)};
  with_format_and_source(p, [&](auto format, auto source) {
    if constexpr (!is_direct(source()))
      launch<widen_kernel<format(), source()>>(queue, cells.grid(), p, cells,
                                               static_cast<uint4*>(data));
  });
  return wide;
}

}  // namespace fp4::cuda
