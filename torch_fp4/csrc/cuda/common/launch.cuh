// The host side of a kernel launch, and dispatch from run-time values to template arguments.
#pragma once

#include <cuda_runtime.h>

#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "cuda/driver.h"
#include "cuda/plan/plan.h"

namespace fp4::cuda {

// The context, GPU and stream that kernels are launched on.
struct Queue {
  ContextId context;
  const Card& card;
  cudaStream_t stream;
};

struct Grid {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
  int cluster = 1;
};

constexpr int kMostSharedBytes = 227 * 1024;  // on Hopper
constexpr int kMostSharedBytesOfAnyCard = 99 * 1024;
constexpr int64_t kMaxBlocks = (1ll << 31) - 1;

// The kernel must call wait_for_previous_kernel() before it touches global memory.
template <auto kKernel, class... Arguments>
void launch(const Queue& queue, const Grid& grid, const Arguments&... arguments) {
  if (grid.shared_bytes > 48 * 1024) {
    // Each context has its own limit. The kernels that need more have no static shared memory.
    thread_local std::optional<ContextId> raised_in;
    if (raised_in != queue.context) {
      check(cudaFuncSetAttribute(
                kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                queue.card.capability == 90 ? kMostSharedBytes : kMostSharedBytesOfAnyCard),
            "reserve shared memory");
      raised_in = queue.context;
    }
  }
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (queue.card.capability >= 90) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {unsigned(grid.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config = {grid.blocks,  grid.threads, grid.shared_bytes,
                                     queue.stream, attributes,   count};
  check(cudaLaunchKernelEx(&config, kKernel, arguments...), "launch a kernel");
}

template <auto kValue>
using Constant = std::integral_constant<decltype(kValue), kValue>;

// Calls `body` with `value`, which is one of those listed, as a compile-time constant.
template <auto kFirst, auto... kOthers, class Body>
void with_constant(decltype(kFirst) value, Body body) {
  if constexpr (sizeof...(kOthers) > 0) {
    if (value != kFirst) return with_constant<kOthers...>(value, body);
  }
  body(Constant<kFirst>());
}

template <class Body>
void with_format(Format format, Body body) {
  with_constant<Format::nvfp4, Format::mxfp4>(format, body);
}

// Calls `body` with the format and the type that its weights are unpacked to.
template <class Body>
void with_operand_types(const Product& p, Body body) {
  if (source_of(p) == Source::float16)
    return body(Constant<Format::nvfp4>(), Constant<Dtype::float16>());
  with_format(p.format, [&](auto format) { body(format, Constant<Dtype::bfloat16>()); });
}

template <class Body>
void with_float_dtype(Dtype dtype, Body body) {
  with_constant<Dtype::bfloat16, Dtype::float16, Dtype::float32>(dtype, body);
}

// Calls `body` with the rows and tokens of `tile`, one of `kTiles`, as compile-time constants.
template <const auto& kTiles, size_t kIndex = 0, class Body>
void with_tile(const Tile& tile, Body body) {
  if constexpr (kIndex == std::size(kTiles)) {
    throw std::logic_error("torch_fp4: the plan names a tile that was not built");
  } else if (tile == kTiles[kIndex]) {
    body(Constant<kTiles[kIndex].rows>(), Constant<kTiles[kIndex].tokens>());
  } else {
    with_tile<kTiles, kIndex + 1>(tile, body);
  }
}

}  // namespace fp4::cuda
