#include "binding/call.h"

#include <pthread.h>

#include <atomic>
#include <stdexcept>

#include "cpu/backend.h"
#include "cuda/backend.h"
#include "hip/backend.h"

namespace fp4::binding {
namespace {

// Torch calls AMD's GPUs CUDA devices too, so a library has one back end for them or the other.
#if defined(FP4_WITH_HIP)
namespace gpu = hip;
#else
namespace gpu = cuda;
#endif

#if defined(FP4_WITH_CUDA) || defined(FP4_WITH_HIP)
constexpr bool kWithGpu = true;
#else
constexpr bool kWithGpu = false;
#endif

// GNU OpenMP's threads do not survive a fork, and a child that gives them work waits forever.
bool threads_are_lost = false;

void parallel_for(int64_t count, int64_t grain, cpu::Context::Body body, void* state) {
  [[maybe_unused]] static const int watching =
      pthread_atfork(nullptr, nullptr, [] { threads_are_lost = true; });
  check(torch_parallel_for(0, count, grain, body, state), "run a parallel loop");
}

cpu::Context cpu_context(Scratch& scratch) {
  uint32_t threads;
  check(torch_get_num_threads(&threads), "count its threads");
  return {threads_are_lost ? 1 : int(threads), parallel_for, scratch};
}

std::atomic<bool> batch_invariant{false};

}  // namespace

// Returns the setting that it replaces.
extern "C" __attribute__((visibility("default"))) int torch_fp4_set_batch_invariant(int enabled) {
  return batch_invariant.exchange(enabled != 0);
}

bool is_batch_invariant() { return batch_invariant.load(std::memory_order_relaxed); }

Call::Call(Device device) : device_(device) {
  if (device.is_cpu()) return;
  if (!kWithGpu)
    throw std::runtime_error(
        "torch_fp4 was built without CUDA, and got a CUDA tensor. Install the CUDA toolkit, put "
        "nvcc on PATH or set CUDA_HOME, and run `TORCH_FP4_CUDA=1 pip install .` in the source "
        "folder; for an AMD GPU, set ROCM_PATH and TORCH_FP4_ROCM=1 instead. Or move the tensors "
        "to the CPU.");
  if (!aoti_torch_get_current_cuda_stream)
    throw std::runtime_error(
        "torch_fp4 cannot reach this torch's CUDA streams. Install a CUDA build of torch.");
  check(aoti_torch_get_current_cuda_stream(device.index, &stream_), "find the current stream");
  check(aoti_torch_create_device_guard(device.index, &guard_), "switch device");
}

Call::~Call() {
  if (guard_) aoti_torch_delete_device_guard(guard_);
}

const Tensor& Call::temporary(Dims sizes, ScalarType dtype) {
  return temporaries_.emplace_back(Tensor::empty(sizes, dtype, device_));
}

void* Call::allocate(size_t bytes) {
  return temporary(Shape({}, {int64_t(bytes)}), ScalarType::uint8).mutable_data();
}

void Call::multiply(const Operand& x, const void* w, float* sums, int64_t m, int64_t n, int64_t k) {
  const auto matrix = [&](const void* data, int32_t dtype, std::array<int64_t, 2> sizes,
                          std::array<int64_t, 2> strides) {
    AtenTensorHandle handle;
    check(
        aoti_torch_create_tensor_from_blob(const_cast<void*>(data), 2, sizes.data(), strides.data(),
                                           0, dtype, device_.type, device_.index, &handle),
        "view scratch memory");
    return StableIValue(handle);
  };
  const int32_t bfloat16 = aoti_torch_dtype_bfloat16(), float32 = aoti_torch_dtype_float32();
  StableIValue stack[] = {matrix(x.data, bfloat16, {m, k}, {m > 1 ? x.row_stride / 2 : k, 1}),
                          matrix(w, bfloat16, {k, n}, {1, k}), StableIValue(float32),
                          matrix(sums, float32, {m, n}, {n, 1})};
  check(torch_call_dispatcher("aten::mm", "dtype_out", stack, kTorchAbi), "multiply a slab");
  aoti_torch_delete_tensor_object(AtenTensorHandle(stack[0]));
}

template <class Context>
Context Call::gpu_context() {
  return {device_.index, stream_, *this, *this};
}

void Call::run(const Product& product, int64_t streams) {
  if (device_.is_cpu()) return cpu::multiply(product, cpu_context(*this));
  if constexpr (kWithGpu) gpu::multiply(product, streams, gpu_context<gpu::Context>());
}

void Call::run(const Quantization& problem) {
  if (device_.is_cpu()) return cpu::quantize(problem, cpu_context(*this));
  if constexpr (kWithGpu) gpu::quantize(problem, gpu_context<gpu::Context>());
}

void Call::run(const Dequantization& problem) {
  if (device_.is_cpu()) return cpu::dequantize(problem, cpu_context(*this));
  if constexpr (kWithGpu) gpu::dequantize(problem, gpu_context<gpu::Context>());
}

void Call::run([[maybe_unused]] const Attention& problem) {
#ifdef FP4_WITH_CUDA
  if (!device_.is_cpu()) return cuda::attend(problem, gpu_context<gpu::Context>());
#endif
  throw std::invalid_argument("the attention kernel runs only on NVIDIA GPUs");
}

bool Call::try_to_run([[maybe_unused]] const ExpertLayer& layer) {
#ifdef FP4_WITH_CUDA
  if (!device_.is_cpu()) return cuda::apply_experts(layer, gpu_context<gpu::Context>());
#endif
  return false;
}

bool Call::try_with_fp8_weights([[maybe_unused]] const Product& product) {
#ifdef FP4_WITH_CUDA
  if (!device_.is_cpu()) return cuda::multiply_fp8_weights(product, gpu_context<gpu::Context>());
#endif
  return false;
}

}  // namespace fp4::binding
