// Entry points of the CPU back end.
#pragma once

#include "core/problem.h"

namespace fp4::cpu {

struct Context {
  using Body = void (*)(int64_t begin, int64_t end, void* state);

  int threads;
  // Runs `body` over [0, count) on torch's thread pool. The body must not throw.
  void (*parallel_for)(int64_t count, int64_t grain, Body body, void* state);
  Scratch& scratch;
};

void multiply(const Product& product, const Context& context);
void quantize(const Quantization& problem, const Context& context);
void dequantize(const Dequantization& problem, const Context& context);

}  // namespace fp4::cpu
