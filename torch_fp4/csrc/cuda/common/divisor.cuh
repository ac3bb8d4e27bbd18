// Integer division by a number that the host knows. It takes two instructions instead of about 25.
#pragma once

#include <bit>

#include "cuda/common/ptx.cuh"

namespace fp4::cuda {

// Exact for dividends below 2^31.
class Divisor {
 public:
  explicit Divisor(int64_t divisor)
      : value(divisor),
        shift_(std::bit_width(value - 1)),
        multiplier_(((1ull << (31 + shift_)) + value - 1) / value) {}

  FP4_DEVICE uint32_t quotient(uint32_t n) const { return __umulhi(2 * n, multiplier_) >> shift_; }
  FP4_DEVICE uint32_t remainder(uint32_t n) const { return n - quotient(n) * value; }

  // Returns the remainder, and leaves the quotient in `n`.
  FP4_DEVICE uint32_t peel(uint32_t& n) const {
    const uint32_t rest = remainder(n);
    n = quotient(n);
    return rest;
  }

  uint32_t value;

 private:
  uint32_t shift_, multiplier_;
};

}  // namespace fp4::cuda
