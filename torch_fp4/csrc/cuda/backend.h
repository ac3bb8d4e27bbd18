// Entry points of the CUDA back end. They enqueue work and never wait for the device.
#pragma once

#include "core/attention.h"
#include "core/experts.h"
#include "core/problem.h"

namespace fp4::cuda {

struct Context {
  int device;    // the caller has made it current
  void* stream;  // a cudaStream_t
  Scratch& scratch;
  Matmul& matmul;
};

// With `streams` above zero, the slices run on up to that many side streams.
void multiply(const Product& product, int64_t streams, const Context& context);
void quantize(const Quantization& problem, const Context& context);
void dequantize(const Dequantization& problem, const Context& context);
void attend(const Attention& problem, const Context& context);

// These return false, having done nothing, if they have no kernels for the problem.
bool multiply_fp8_weights(const Product& product, const Context& context);
bool apply_experts(const ExpertLayer& layer, const Context& context);

}  // namespace fp4::cuda
