// Whether a vendor's library takes a product in place of our kernels. torch_fp4/_dispatch/routes
// makes the calls. No route has run on its hardware, so the thresholds are reasoned and not
// measured.
#pragma once

#include "core/formats.h"

namespace fp4::routes {

enum class Route : uint8_t { none, scaled_mm, aiter };

// What a device and the installed libraries offer: a set of these bits.
using Offers = uint8_t;
constexpr Offers kScaledMmNvfp4 = 1, kScaledMmMxfp4 = 2, kAiter = 4;
constexpr Offers kAtAnyM = 8;        // the user's request
constexpr Offers kNvfp4NIn64s = 16;  // this cuBLAS is wrong on this card for any other n

// What the choice needs to know of a W4A4 product. No route takes any other.
struct Candidate {
  Format format;
  int64_t m, n, k;
  bool shuffled_w;
  bool bare_bfloat16;  // the result is bfloat16, with no global scale and no bias
};

Route choose(const Candidate& product, Offers offers);

}  // namespace fp4::routes
