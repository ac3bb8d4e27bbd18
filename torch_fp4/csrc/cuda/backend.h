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
};

// With `streams` above zero, the slices run on up to that many side streams.
void multiply(const Product& product, int64_t streams, const Context& context);
void quantize(const Quantization& problem, const Context& context);
void dequantize(const Dequantization& problem, const Context& context);
void attend(const Attention& problem, const Context& context);

// Returns false, having done nothing, if it has no kernels for the layer.
bool apply_experts(const ExpertLayer& layer, const Context& context);

}  // namespace fp4::cuda
