// Decoded bytes. A look-up runs on the load ports, which the kernels leave more idle than the
// vector ports.
#pragma once

#include "core/formats.h"

namespace fp4::cpu {

struct Tables {
  float code_pairs[256][2];
  // By format. The E8M0 scale 2^-127 counts as zero, as the range promise of a product allows:
  // every zero block has it, and a subnormal factor is very slow on many CPUs.
  float weight_scales[2][256];
};

extern const Tables kTables;

}  // namespace fp4::cpu
