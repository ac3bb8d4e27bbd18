#include "cuda/driver.h"

#include <cuda.h>

#include <map>
#include <stdexcept>
#include <string>

namespace fp4::cuda {
namespace {

std::string release_name(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

// The runtime is linked in, so a driver that is new enough for torch can be too old for it.
std::string advice_on_driver() {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return ". No NVIDIA driver was found.";
  const bool needs_next_major = driver / 1000 == 12 && CUDART_VERSION / 1000 == 13;
  return ". torch_fp4 was built with CUDA " + release_name(CUDART_VERSION) +
         ", and the driver supports CUDA " + release_name(driver) + ". Update the driver" +
         (needs_next_major ? " to 580 or later" : "") +
         ", or reinstall torch_fp4 with CUDA_HOME set to a toolkit that the driver supports.";
}

void check_driver(CUresult status, const char* action) {
  check(cudaError_t(status), action);  // the runtime numbers its errors as the driver does
}

}  // namespace

void throw_cuda_error(cudaError_t status, const char* action) {
  const bool is_driver_too_old = status == cudaErrorInsufficientDriver ||
                                 status == cudaErrorCallRequiresNewerDriver ||
                                 status == cudaErrorUnsupportedPtxVersion;
  const std::string advice = is_driver_too_old ? advice_on_driver() : "";
  cudaGetLastError();  // so that the next call does not report it again
  throw std::runtime_error(std::string("torch_fp4: CUDA failed to ") + action + ": " +
                           cudaGetErrorString(status) + advice);
}

void* find_driver_function(const char* name) {
  constexpr unsigned kSignaturesOf = 12000;  // CUDA 12.0
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found;
  check(cudaGetDriverEntryPointByVersion(name, &function, kSignaturesOf, cudaEnableDefault, &found),
        "reach the driver");
  if (!function) throw_cuda_error(cudaErrorCallRequiresNewerDriver, "reach the driver");
  return function;
}

ContextId current_context(int device) {
  static const auto get_current = FP4_DRIVER_FUNCTION(cuCtxGetCurrent);
  static const auto get_id = FP4_DRIVER_FUNCTION(cuCtxGetId);
  CUcontext context = nullptr;
  check_driver(get_current(&context), "find the current context");
  // cudaSetDevice would replace the caller's context, and with it the meaning of the null stream.
  if (!context) check(cudaSetDevice(device), "select the device");
  ContextId id;
  check_driver(get_id(nullptr, &id), "identify the current context");
  return id;
}

bool is_in_primary_context(int device, cudaStream_t stream) {
  static const auto retain_primary = FP4_DRIVER_FUNCTION(cuDevicePrimaryCtxRetain);
  static const auto get_current = FP4_DRIVER_FUNCTION(cuCtxGetCurrent);
  static const auto get_context = FP4_DRIVER_FUNCTION(cuStreamGetCtx);
  thread_local std::map<int, CUcontext> primaries;
  CUcontext& primary = primaries[device];
  if (!primary) check_driver(retain_primary(&primary, device), "find the primary context");
  CUcontext context = nullptr;
  check_driver(get_current(&context), "find the current context");
  // Some drivers refuse to name the context of a green stream.
  return context == primary && get_context(stream, &context) == CUDA_SUCCESS && context == primary;
}

}  // namespace fp4::cuda
