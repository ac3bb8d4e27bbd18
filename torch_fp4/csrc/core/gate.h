// SwiGLU as an epilogue: two weight rows, a gate and an up, make one result.
#pragma once

#include <cmath>

#include "core/formats.h"

namespace fp4 {

// Where a weight keeps the gate and the up of result j: in rows 2j and 2j + 1, or in row j of its
// first and second halves.
enum class GateRows : uint8_t { none, interleaved, halves };

struct Gate {
  GateRows rows = GateRows::none;
  float alpha = 1;
  float limit = INFINITY;  // above zero
  float up_shift = 0;

  FP4_INLINE explicit operator bool() const { return rows != GateRows::none; }

  // The comparisons let a NaN through, which fminf would not.
  FP4_INLINE float operator()(float gate, float up) const {
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    return (up + up_shift) * (gate / (1 + expf(-alpha * gate)));
  }
};

}  // namespace fp4
