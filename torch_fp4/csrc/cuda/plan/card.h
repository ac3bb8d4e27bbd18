// What the planner knows of a GPU.
#pragma once

#include "core/plan_query.h"

namespace fp4::cuda {

// The published figures of an architecture's best-known card. Its other cards are taken to have the
// same rates for each multiprocessor, except for the memory bandwidth, which a card reports.
struct Architecture {
  int capability;
  int sm_count;
  int memory_gb_per_s;
  int tensor_tflops;  // dense bfloat16, with float32 accumulators
  int mma_tflops;     // the part of that which mma.sync reaches
  int shared_kb;      // of a multiprocessor
  int l2_mb;

  constexpr double bytes_per_sm_us() const { return 1e3 * memory_gb_per_s / sm_count; }
  constexpr double mma_flops_per_sm_us() const { return 1e6 * mma_tflops / sm_count; }
  constexpr double flops_per_sm_us() const { return 1e6 * tensor_tflops / sm_count; }
};

// Only Hopper has been measured. The B200's mma.sync is taken to be as fast as Hopper's.
inline constexpr Architecture kArchitectures[] = {
    {80, 108, 2039, 312, 312, 164, 40},     // A100 80GB
    {86, 82, 936, 71, 71, 100, 6},          // RTX 3090
    {89, 128, 1008, 165, 165, 100, 72},     // RTX 4090
    {90, 132, 3350, 989, 640, 228, 50},     // H100 SXM
    {100, 148, 8000, 2250, 720, 228, 126},  // B200
    {120, 170, 1792, 210, 210, 100, 96},    // RTX 5090
};

// A capability that is not listed gets the nearest older one.
constexpr Architecture architecture_of(int capability) {
  Architecture found = kArchitectures[0];
  for (const Architecture& each : kArchitectures)
    if (each.capability <= capability) found = each;
  return found;
}

struct Card {
  int capability;  // of the machine code that runs there: 90 for sm_90a, 80 for compute_80 PTX
  int sm_count;
  Architecture architecture;  // of the hardware

  constexpr bool has_wgmma() const { return capability == 90; }
};

// A bandwidth of zero is unknown.
constexpr Card describe_card(int capability, int sm_count, int hardware, int memory_gb_per_s) {
  Architecture architecture = architecture_of(hardware);
  if (memory_gb_per_s > 0)
    architecture.memory_gb_per_s = memory_gb_per_s * architecture.sm_count / sm_count;
  return {capability, sm_count, architecture};
}

constexpr Card card_of(const PlanQuery& query) {
  return describe_card(query.capability, query.sm_count, query.hardware, query.memory_gb_per_s);
}

// A cluster lies within one of the chip's groups of multiprocessors, which not every size divides.
constexpr int multiprocessors_for_clusters(int size, const Card& card) {
  constexpr int kOf132[] = {132, 132, 117, 120, 110, 102, 105, 120};  // measured on an H100
  return card.sm_count * kOf132[size - 1] / 132;
}

}  // namespace fp4::cuda
