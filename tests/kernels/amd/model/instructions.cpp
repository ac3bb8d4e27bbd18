#include "instructions.h"

#include <bit>
#include <cmath>

#include "workgroup.h"

namespace {

using model::kLanes;

constexpr int kSide = 16;  // of an MFMA's result
constexpr float kE2m1[16] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0f, -0.5, -1, -1.5, -2, -3, -4, -6};

float widen(uint16_t bfloat16) { return std::bit_cast<float>(uint32_t(bfloat16) << 16); }

// What a lane brings to an MFMA: elements of row `lane % 16` of both operands, from
// k = `lane / 16 * kCount` on.
template <int kCount>
struct Operands {
  float a[kCount], b[kCount];
  double a_scale = 1, b_scale = 1;
  Float4 sums;
};

// Lane l holds column `l % 16` of the result, and four rows from `l / 16 * 4` on.
template <int kCount, class Dot>
void multiply(void* const (&lanes)[kLanes]) {
  const auto lane = [&](int index) -> auto& {
    return *static_cast<Operands<kCount>*>(lanes[index]);
  };
  double result[kSide][kSide] = {};
  for (int first = 0; first < kLanes; first += kSide) {
    Dot b[kCount][kSide];
    double b_scales[kSide];
    for (int column = 0; column < kSide; ++column) {
      for (int k = 0; k < kCount; ++k) b[k][column] = lane(first + column).b[k];
      b_scales[column] = lane(first + column).b_scale;
    }
    for (int row = 0; row < kSide; ++row) {
      const auto& a = lane(first + row);
      Dot dots[kSide] = {};
      for (int k = 0; k < kCount; ++k) {
#pragma GCC unroll 1  // or it would not be vectorised
        for (int column = 0; column < kSide; ++column) dots[column] += a.a[k] * b[k][column];
      }
      for (int column = 0; column < kSide; ++column)
        result[row][column] += dots[column] * a.a_scale * b_scales[column];
    }
  }
  for (int l = 0; l < kLanes; ++l) {
    for (int i = 0; i < 4; ++i) lane(l).sums[i] += result[l / kSide * 4 + i][l % kSide];
  }
}

template <int kCount, class Vector>
Float4 mfma_bf16(Vector a, Vector b, Float4 c) {
  Operands<kCount> mine;
  for (int k = 0; k < kCount; ++k) mine.a[k] = widen(a[k]), mine.b[k] = widen(b[k]);
  mine.sums = c;
  model::join_wave(multiply<kCount, double>, &mine);
  return mine.sums;
}

struct Exchange {
  int value, source = 0;
  uint64_t result = 0;

  static Exchange& of(void* lane) { return *static_cast<Exchange*>(lane); }
};

void permute(void* const (&lanes)[kLanes]) {
  for (void* lane : lanes)
    Exchange::of(lane).result = Exchange::of(lanes[Exchange::of(lane).source]).value;
}

void vote(void* const (&lanes)[kLanes]) {
  uint64_t mask = 0;
  for (int l = 0; l < kLanes; ++l) mask |= uint64_t(Exchange::of(lanes[l]).value) << l;
  for (void* lane : lanes) Exchange::of(lane).result = mask;
}

}  // namespace

int __builtin_amdgcn_ds_bpermute(int byte_address, int value) {
  Exchange mine = {value, byte_address >> 2 & (kLanes - 1)};
  model::join_wave(permute, &mine);
  return mine.result;
}

uint64_t __builtin_amdgcn_ballot_w64(bool condition) {
  Exchange mine = {condition};
  model::join_wave(vote, &mine);
  return mine.result;
}

void __builtin_amdgcn_s_waitcnt(int counters) {
  constexpr int kVmcntBits = 0xC00F;
  if ((counters & kVmcntBits) == 0) model::finish_copies();
}

// Each lane names its own source. Its target is the wave's, plus its number times the size.
void __builtin_amdgcn_global_load_lds(void* from, void* wave_target, int bytes, int offset, int) {
  char* to = static_cast<char*>(wave_target) + model::thread_index % kLanes * bytes;
  model::start_copy(to + offset, static_cast<char*>(from) + offset, bytes);
}

Float4 __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(Short4 a, Short4 b, Float4 c, int, int, int) {
  return mfma_bf16<4>(a, b, c);
}

#if defined(__gfx950__)

namespace {

double power_of_two(uint8_t exponent) {
  return std::bit_cast<double>(uint64_t(exponent + 1023 - 127) << 52);
}

// The conversions take only the exponent field. They are given the worst reading of 255: not NaN.
double conversion_scale(float scale) { return power_of_two(std::bit_cast<uint32_t>(scale) >> 23); }

// The nearest code, the even one at a tie, saturating.
uint32_t nearest_code(double value) {
  const double magnitude = std::abs(value);
  uint32_t code = 0;
  for (; code < 7; ++code) {
    const double midpoint = (kE2m1[code] + kE2m1[code + 1]) / 2;
    if (magnitude < midpoint || (magnitude == midpoint && code % 2 == 0)) break;
  }
  return code | std::signbit(value) << 3;
}

}  // namespace

Float4 __builtin_amdgcn_mfma_f32_16x16x32_bf16(Bfloat8 a, Bfloat8 b, Float4 c, int, int, int) {
  return mfma_bf16<8>(a, b, c);
}

Float4 __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(const Int8& a, const Int8& b, Float4 c,
                                                        int a_format, int b_format, int a_byte,
                                                        uint32_t a_scales, int b_byte,
                                                        uint32_t b_scales) {
  constexpr int kFormatE2m1 = 4, kCount = 32;
  if (a_format != kFormatE2m1 || b_format != kFormatE2m1) model::fail("a format other than E2M1");
  const auto e8m0 = [](uint8_t byte) { return byte == 255 ? NAN : power_of_two(byte); };
  Operands<kCount> mine;
  for (int k = 0; k < kCount; ++k) {
    mine.a[k] = kE2m1[a[k / 8] >> k % 8 * 4 & 15];
    mine.b[k] = kE2m1[b[k / 8] >> k % 8 * 4 & 15];
  }
  mine.a_scale = e8m0(a_scales >> 8 * a_byte);
  mine.b_scale = e8m0(b_scales >> 8 * b_byte);
  mine.sums = c;
  model::join_wave(multiply<kCount, float>, &mine);  // a block's sum of codes is exact in float
  return mine.sums;
}

Float2 __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(uint32_t codes, float scale, int byte) {
  const auto decode = [&](int shift) {
    return float(kE2m1[codes >> shift & 15] * conversion_scale(scale));
  };
  return Float2{decode(8 * byte), decode(8 * byte + 4)};
}

Bfloat2 __builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(uint32_t codes, float scale, int byte) {
  const Float2 values = __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(codes, scale, byte);
  const auto narrow = [](float exact) { return uint16_t(std::bit_cast<uint32_t>(exact) >> 16); };
  return Bfloat2{narrow(values[0]), narrow(values[1])};
}

uint32_t __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(uint32_t old, float first, float second,
                                                  float scale, int byte) {
  const double divisor = conversion_scale(scale);
  const uint32_t codes = nearest_code(first / divisor) | nearest_code(second / divisor) << 4;
  return (old & ~(0xFFu << 8 * byte)) | codes << 8 * byte;
}

uint32_t __builtin_amdgcn_cvt_scalef32_pk_fp4_bf16(uint32_t old, Bfloat2 pair, float scale,
                                                   int byte) {
  return __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(old, widen(pair[0]), widen(pair[1]), scale, byte);
}

#endif
