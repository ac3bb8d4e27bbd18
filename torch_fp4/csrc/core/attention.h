// One decoding step of a layer's attention, as the binding hands it to a back end.
// docs/generation.md says what it computes.
#pragma once

#include "core/problem.h"

namespace fp4 {

// Arrays are contiguous unless they have a stride, and `void` ones hold `dtype`.
struct Attention {
  struct Projection {
    const void* data;  // [batch, heads or kv_heads, head_size]
    int64_t stride;    // between sequences, in elements
    const void* norm;  // [head_size], or null for no RMS norm
  };

  Dtype dtype;  // bfloat16 or float16
  int batch, heads, kv_heads, head_size;
  Projection q, k, v;
  float eps, norm_shift;
  const float* rotation;  // [batch, q and k, cosines and sines, head_size / 2]

  // The kernel that runs just before must not write these: they are read while it finishes.
  void *keys, *values;  // [batch, kv_heads, capacity, head_size], aligned to 16 bytes
  const uint8_t* mask;  // [batch, capacity], zero for padding; or null
  int capacity;
  // The new token goes to slot held + *step, and attends to `window` slots that end there.
  int held, window;
  const int32_t* step;

  float scale;
  float softcap;      // zero for none
  const void* sinks;  // [heads], or null
  void* out;          // [batch, heads, head_size]
};

}  // namespace fp4
