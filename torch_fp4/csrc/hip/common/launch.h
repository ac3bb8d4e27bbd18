// The host side of a kernel launch. Simple kernels use `Cells`, a [slices, rows, per_row] index
// space in which each thread gets one cell.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>

#include "hip/common/wave.h"

namespace fp4::hip {

inline void check(hipError_t status, const char* action) {
  if (status == hipSuccess) return;
  (void)hipGetLastError();  // or torch would blame its next call
  throw std::runtime_error(std::string("torch_fp4: HIP failed to ") + action + ": " +
                           hipGetErrorString(status));
}

// A grid has fewer than 2^32 threads, so more blocks than this take several launches.
constexpr int64_t kMaxGridBlocks = (1ll << 31) / kBlockThreads;

template <class... Arguments>
void launch(void (*kernel)(Arguments...), int64_t blocks, size_t lds_bytes, hipStream_t stream,
            std::type_identity_t<Arguments>... arguments) {
  hipLaunchKernelGGL(kernel, dim3(blocks), dim3(kBlockThreads), lds_bytes, stream, arguments...);
  check(hipGetLastError(), "launch a kernel");
}

struct Cells {
  int64_t slices, rows, per_row;
  int64_t first = 0;  // of this launch

  FP4_INLINE int64_t count() const { return slices * rows * per_row; }

  // Calls `body(slice, row, cell)` if this thread has a cell. Neighbouring lanes get neighbours.
  template <class Body>
  FP4_DEVICE void with_mine(Body body) const {
    const int64_t index = first + (blockIdx.x * kBlockThreads + threadIdx.x),
                  line = index / per_row;
    if (index < count()) body(line / rows, line % rows, index % per_row);
  }
};

template <class... Arguments>
void launch_cells(void (*kernel)(Cells, Arguments...), Cells cells, hipStream_t stream,
                  std::type_identity_t<Arguments>... arguments) {
  for (; cells.first < cells.count(); cells.first += kMaxGridBlocks * kBlockThreads) {
    const int64_t blocks = ceil_div(cells.count() - cells.first, kBlockThreads);
    launch(kernel, std::min(blocks, kMaxGridBlocks), 0, stream, cells, arguments...);
  }
}

}  // namespace fp4::hip
