#include "routes/choice.h"

#include <algorithm>

namespace fp4::routes {
namespace {

// Up to here the weight's bandwidth is the limit, which the FP4 tensor cores do not raise.
constexpr int64_t kDecodeM = 32;
// Our scaled MFMA kernels are laid out for this much. Beyond it aiter's assembly has the edge.
constexpr int64_t kOwnMfmaM = 256;

bool scaled_mm_serves(const Candidate& p, Offers offers) {
  if (p.shuffled_w || p.k % 32 != 0 || p.n % 16 != 0) return false;
  if (p.format == Format::nvfp4)
    return offers & kScaledMmNvfp4 && (p.n % 64 == 0 || !(offers & kNvfp4NIn64s));
  // Torch's MXFP4 kernel writes bfloat16 only, and so would round before any epilogue.
  return offers & kScaledMmMxfp4 && p.bare_bfloat16;
}

bool aiter_serves(const Candidate& p, Offers offers) {
  // With any other k its kernels give wrong results and no error. With any other n the released
  // version has a kernel only for the shapes that it was tuned on.
  return offers & kAiter && p.format == Format::mxfp4 && p.shuffled_w && p.k % 256 == 0 &&
         p.n % 128 == 0 && p.bare_bfloat16;
}

}  // namespace

Route choose(const Candidate& p, Offers offers) {
  // Neither library promises 64-bit indices.
  const double largest = std::max({1.0 * p.m * p.n, 1.0 * p.m * p.k, 1.0 * p.n * p.k});
  if (p.k == 0 || largest >= 0x1p31) return Route::none;
  const bool any_m = offers & kAtAnyM;
  if (scaled_mm_serves(p, offers) && (any_m || p.m > kDecodeM)) return Route::scaled_mm;
  if (aiter_serves(p, offers) && (any_m || p.m > kOwnMfmaM)) return Route::aiter;
  return Route::none;
}

// For `info` and `check`. The enumerations go by their numbers.
extern "C" __attribute__((visibility("default"))) int torch_fp4_choose_route(
    int64_t offers, int64_t format, int64_t m, int64_t n, int64_t k, int64_t shuffled_w,
    int64_t bare_bfloat16) {
  return int(choose({Format(format), m, n, k, bool(shuffled_w), bool(bare_bfloat16)}, offers));
}

}  // namespace fp4::routes
