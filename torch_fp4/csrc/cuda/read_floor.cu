// The benchmarks' yardstick: a kernel that does nothing but read.
#include "cuda/common/launch.cuh"
#include "cuda/common/ptx.cuh"

namespace fp4::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kLoadsInFlight = 4;

__device__ uint32_t sink;

__global__ void __launch_bounds__(kThreads) read_kernel(const uint4* data, int64_t count) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int64_t stride = gridDim.x * kThreads;
  uint32_t digest = 0;
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += kLoadsInFlight * stride) {
    uint4 values[kLoadsInFlight];
#pragma unroll
    for (int j = 0; j < kLoadsInFlight; ++j)
      values[j] = i + j * stride < count ? load_once(data + i + j * stride) : uint4{};
#pragma unroll
    for (const uint4& v : values) digest ^= v.x ^ v.y ^ v.z ^ v.w;
  }
  if (digest == 0x12345678) sink = digest;  // keeps the loads alive
}

}  // namespace
}  // namespace fp4::cuda

extern "C" __attribute__((visibility("default"))) int torch_fp4_read_floor(const void* data,
                                                                           int64_t bytes,
                                                                           int blocks, int overlap,
                                                                           void* stream) {
  using namespace fp4::cuda;
  const Card card = {overlap ? 90 : 80, 0, {}};  // only Hopper and later overlap launches
  try {
    launch<read_kernel>({0, card, static_cast<cudaStream_t>(stream)}, {dim3(blocks), kThreads},
                        static_cast<const uint4*>(data), bytes / 16);
    return 0;
  } catch (const std::exception&) {
    return 1;
  }
}
