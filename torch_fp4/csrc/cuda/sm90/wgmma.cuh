// Wrappers of the wgmma instructions. The weights are the A operand, in registers, and x is the B
// operand, in shared memory.
#pragma once

#include "cuda/common/ptx.cuh"

namespace fp4::cuda::sm90 {

// Orders the warp's writes of registers before the wgmmas that follow.
FP4_DEVICE void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FP4_DEVICE void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most kPending committed groups are still running.
template <int kPending>
FP4_DEVICE void wait_for_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Describes rows of 128 bytes in TMA's 128-byte swizzle, 32 bytes of k from `stage + offset` on.
FP4_DEVICE uint64_t describe_tokens(uint32_t stage, uint32_t offset) {
  constexpr uint64_t kSwizzle128 = 1ull << 62, kEightRowStride = uint64_t(8 * 128 >> 4) << 32;
  return kSwizzle128 | kEightRowStride | ((stage & 0x3FFFF) / 16 + offset / 16);
}

// The types of the weights and of x.
enum class Operands { bfloat16, float16, e4m3_e4m3, e5m2_e4m3, e5m2_e5m2 };

// sums[64 x 8 * kCount] = a[64 x 32 bytes] * b + (accumulate ? sums : 0), in mma's fragment
// layouts.
template <Operands kTypes, int kCount>
FP4_DEVICE void wgmma(float (&sums)[kCount][4], const uint32_t (&a)[4], uint64_t b,
                      bool accumulate);

// Inline assembly wants every operand spelt out, so each width extends the one before.
// clang-format off
#define FP4_SUMS(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define FP4_NAMES_8 "%0,%1,%2,%3"
#define FP4_NAMES_16 FP4_NAMES_8 ",%4,%5,%6,%7"
#define FP4_NAMES_32 FP4_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define FP4_NAMES_48 FP4_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define FP4_NAMES_64 FP4_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define FP4_NAMES_96 FP4_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43" \
    ",%44,%45,%46,%47"
#define FP4_NAMES_128 FP4_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59" \
    ",%60,%61,%62,%63"
#define FP4_NAMES_160 FP4_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75" \
    ",%76,%77,%78,%79"
#define FP4_NAMES_176 FP4_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define FP4_NAMES_192 FP4_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define FP4_NAMES_256 FP4_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107" \
    ",%108,%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119" \
    ",%120,%121,%122,%123,%124,%125,%126,%127"
#define FP4_SUMS_8 FP4_SUMS(0)
#define FP4_SUMS_16 FP4_SUMS_8, FP4_SUMS(1)
#define FP4_SUMS_32 FP4_SUMS_16, FP4_SUMS(2), FP4_SUMS(3)
#define FP4_SUMS_48 FP4_SUMS_32, FP4_SUMS(4), FP4_SUMS(5)
#define FP4_SUMS_64 FP4_SUMS_48, FP4_SUMS(6), FP4_SUMS(7)
#define FP4_SUMS_96 FP4_SUMS_64, FP4_SUMS(8), FP4_SUMS(9), FP4_SUMS(10), FP4_SUMS(11)
#define FP4_SUMS_128 FP4_SUMS_96, FP4_SUMS(12), FP4_SUMS(13), FP4_SUMS(14), FP4_SUMS(15)
#define FP4_SUMS_160 FP4_SUMS_128, FP4_SUMS(16), FP4_SUMS(17), FP4_SUMS(18), FP4_SUMS(19)
#define FP4_SUMS_176 FP4_SUMS_160, FP4_SUMS(20), FP4_SUMS(21)
#define FP4_SUMS_192 FP4_SUMS_176, FP4_SUMS(22), FP4_SUMS(23)
#define FP4_SUMS_256 FP4_SUMS_192, FP4_SUMS(24), FP4_SUMS(25), FP4_SUMS(26), FP4_SUMS(27), \
    FP4_SUMS(28), FP4_SUMS(29), FP4_SUMS(30), FP4_SUMS(31)

#define FP4_WGMMA(name, n, types, modifiers, operands, flag)                                \
  template <>                                                                               \
  FP4_DEVICE void wgmma<Operands::name>(float (&sums)[n / 8][4], const uint32_t (&a)[4],    \
                                        uint64_t b, bool accumulate) {                      \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " flag ", 0;\n"                            \
                 "wgmma.mma_async.sync.aligned.m64n" #n types " {" FP4_NAMES_##n "}, "      \
                 operands ", p, " modifiers "; }"                                           \
                 : FP4_SUMS_##n                                                             \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate))); \
  }
#define FP4_WGMMAS(n, operands, flag)                                    \
  FP4_WGMMA(bfloat16, n, "k16.f32.bf16.bf16", "1, 1, 0", operands, flag) \
  FP4_WGMMA(float16, n, "k16.f32.f16.f16", "1, 1, 0", operands, flag)    \
  FP4_WGMMA(e4m3_e4m3, n, "k32.f32.e4m3.e4m3", "1, 1", operands, flag)   \
  FP4_WGMMA(e5m2_e4m3, n, "k32.f32.e5m2.e4m3", "1, 1", operands, flag)   \
  FP4_WGMMA(e5m2_e5m2, n, "k32.f32.e5m2.e5m2", "1, 1", operands, flag)

FP4_WGMMAS(16, "{%8,%9,%10,%11}, %12", "%13")
FP4_WGMMAS(32, "{%16,%17,%18,%19}, %20", "%21")
FP4_WGMMAS(48, "{%24,%25,%26,%27}, %28", "%29")
FP4_WGMMAS(64, "{%32,%33,%34,%35}, %36", "%37")
FP4_WGMMAS(96, "{%48,%49,%50,%51}, %52", "%53")
FP4_WGMMAS(128, "{%64,%65,%66,%67}, %68", "%69")
FP4_WGMMAS(160, "{%80,%81,%82,%83}, %84", "%85")
FP4_WGMMAS(176, "{%88,%89,%90,%91}, %92", "%93")
FP4_WGMMAS(192, "{%96,%97,%98,%99}, %100", "%101")
FP4_WGMMAS(256, "{%128,%129,%130,%131}, %132", "%133")
// clang-format on

}  // namespace fp4::cuda::sm90
