// Stands in for HIP's header, so that the kernels compile as plain C++ and run on the model.
#pragma once

#include "instructions.h"
#include "workgroup.h"

#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __syncthreads model::barrier
#define __bf16 uint16_t

#define threadIdx (model::Coordinate{model::thread_index})
#define blockIdx (model::Coordinate{model::block_index})

struct dim3 {
  unsigned x;
  explicit dim3(unsigned count) : x(count) {}
};

enum hipError_t { hipSuccess };
enum { hipEventDisableTiming, hipStreamNonBlocking };
using hipStream_t = struct Stream*;
using hipEvent_t = struct Event*;

struct hipDeviceProp_t {
  const char* gcnArchName;
  int multiProcessorCount;
};

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device);
hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags);
hipError_t hipStreamDestroy(hipStream_t stream);
hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags);
hipError_t hipEventDestroy(hipEvent_t event);
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream);
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags);
hipError_t hipMemsetAsync(void* data, int byte, size_t count, hipStream_t stream);

// The model reports its errors by throwing.
inline hipError_t hipGetLastError() { return hipSuccess; }
inline const char* hipGetErrorString(hipError_t) { return "no error"; }

void enqueue(hipStream_t stream, std::function<void()> work);

template <class Kernel, class... Arguments>
void hipLaunchKernelGGL(Kernel kernel, dim3 blocks, dim3 threads, size_t lds_bytes,
                        hipStream_t stream, Arguments... arguments) {
  enqueue(stream,
          [=] { model::run_grid(blocks.x, threads.x, lds_bytes, [&] { kernel(arguments...); }); });
}
