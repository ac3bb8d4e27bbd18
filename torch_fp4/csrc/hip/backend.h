// Entry points of the HIP back end, for gfx950 and gfx942. They never wait for the device.
// It is compiled and simulated, but has not run on either card.
#pragma once

#include "core/problem.h"

namespace fp4::hip {

struct Context {
  int device;    // current already
  void* stream;  // a hipStream_t
  Scratch& scratch;
  Matmul& matmul;
};

void multiply(const Product& product, int64_t streams, const Context& context);
void quantize(const Quantization& problem, const Context& context);
void dequantize(const Dequantization& problem, const Context& context);

}  // namespace fp4::hip
