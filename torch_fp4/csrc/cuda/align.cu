// Copies a product's operands into the aligned rows of whole pieces that the fast kernels read. It
// serves a k that is not a multiple of 32, views at odd addresses, and shuffled codes.
//
// Layout: the weight stays packed. Zeros fill the last piece of every row.
// Work split: a thread takes a piece of a packed operand, or 16 bytes of any other.
// Limit: memory bandwidth.
#include "cuda/common/divisor.cuh"
#include "cuda/common/pieces.cuh"
#include "cuda/kernels.cuh"

namespace fp4::cuda {
namespace {

constexpr int kThreads = 256;

struct Copy {
  Operand from;
  uint8_t *data, *scales;  // contiguous
  Divisor rows, chunks;    // in a slice, and in a row
  uint32_t count;
};

template <Format kFormat>
FP4_DEVICE void copy_chunk(const Copy& copy, uint32_t index, int64_t k) {
  if (index >= copy.count) return;
  uint32_t slice = index;
  const int64_t chunk = copy.chunks.peel(slice), row = copy.rows.peel(slice);
  uint4* to = reinterpret_cast<uint4*>(copy.data) + index;
  if (copy.from.dtype != Dtype::e2m1) {
    *to = load_or_zeros(128 * chunk < k * bits_per_element(copy.from.dtype),
                        copy.from.row(slice, row) + 16 * chunk);
    return;
  }
  const PackedPiece piece = load_packed_piece(PackedRow(copy.from, slice, row),
                                              PieceOffsets<kFormat>(copy.from, chunk * kPiece, k));
  *to = {piece.words[0], piece.words[1], piece.words[2], piece.words[3]};
  reinterpret_cast<ScaleBytes<kFormat>*>(copy.scales)[index] = piece.scales;
}

template <Format kFormat>
__global__ void __launch_bounds__(kThreads)
    align_kernel(const __grid_constant__ Copy w, const __grid_constant__ Copy x, int64_t k) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  index < w.count ? copy_chunk<kFormat>(w, index, k) : copy_chunk<kFormat>(x, index - w.count, k);
}

// Gives `to` its memory.
Copy prepare_copy(const Operand& from, Operand& to, int64_t slices, int64_t rows,
                  Scratch& scratch) {
  const int64_t bytes = slices * to.slice_stride;
  const int64_t scale_bytes = from.dtype == Dtype::e2m1 ? slices * to.scales.slice_stride : 0;
  auto* data = static_cast<uint8_t*>(scratch.allocate(bytes + scale_bytes));
  to.data = data, to.scales.data = scale_bytes ? data + bytes : nullptr;
  return {
      from, data, data + bytes, Divisor(rows), Divisor(to.row_stride / 16), uint32_t(bytes / 16)};
}

}  // namespace

Product align_operands(const Product& p, const Plan& plan, Scratch& scratch, const Queue& queue) {
  Product aligned = after_w_pass(p, plan);
  const Copy w = prepare_copy(p.w, aligned.w, p.slices, p.n, scratch);
  const Copy x = w_pass_copies_x(p, plan) ? prepare_copy(p.x, aligned.x, p.slices, p.m, scratch)
                                          : Copy{{}, nullptr, nullptr, Divisor(1), Divisor(1), 0};
  const Grid grid = {dim3(ceil_div(w.count + x.count, kThreads)), kThreads};
  with_format(p.format,
              [&](auto format) { launch<align_kernel<format()>>(queue, grid, w, x, p.k); });
  return aligned;
}

}  // namespace fp4::cuda
