// What one call needs from torch on its device: the device made current, temporary tensors, and
// the thread pool or the stream for the back end.
#pragma once

#include <vector>

#include "binding/tensor.h"
#include "core/attention.h"
#include "core/experts.h"
#include "core/problem.h"

namespace fp4::binding {

// The process-wide switch, as it stands now.
bool is_batch_invariant();

class Call final : private Scratch, private Matmul {
 public:
  explicit Call(Device device);
  Call(const Call&) = delete;
  ~Call();

  // A contiguous tensor that lives as long as the call; the reference, until the next is made.
  // A GPU may still be using it by then, which is safe: torch reuses memory in stream order.
  const Tensor& temporary(Dims sizes, ScalarType dtype);

  void run(const Product& product, int64_t streams);
  void run(const Quantization& problem);
  void run(const Dequantization& problem);
  void run(const Attention& problem);
  // False, with nothing done, if the back end has no kernels for the problem.
  bool try_to_run(const ExpertLayer& layer);
  bool try_with_fp8_weights(const Product& product);

 private:
  template <class Context>
  Context gpu_context();
  void* allocate(size_t bytes) override;
  void multiply(const Operand& x, const void* w, float* sums, int64_t m, int64_t n,
                int64_t k) override;

  Device device_;
  DeviceGuardHandle guard_ = nullptr;
  void* stream_ = nullptr;
  std::vector<Tensor> temporaries_;
};

}  // namespace fp4::binding
