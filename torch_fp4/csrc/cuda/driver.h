// What the back end needs of CUDA's driver: its errors, its functions and the caller's context.
#pragma once

#include <cuda_runtime_api.h>

namespace fp4::cuda {

[[noreturn]] void throw_cuda_error(cudaError_t status, const char* action);

// `action` completes "CUDA failed to ...".
inline void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) throw_cuda_error(status, action);
}

// Found through the runtime, so that the library loads on machines with no driver.
void* find_driver_function(const char* name);
#define FP4_DRIVER_FUNCTION(name) reinterpret_cast<decltype(&name)>(find_driver_function(#name))

// Unlike its handle, a context's id is never used again.
using ContextId = unsigned long long;

// The calling thread's context. Only a thread that has none is given the primary one of `device`.
ContextId current_context(int device);

// False under a green context or one from cuCtxCreate, and for a stream of such a context.
bool is_in_primary_context(int device, cudaStream_t stream);

}  // namespace fp4::cuda
