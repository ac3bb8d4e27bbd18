// Chooses the instruction set at run time, and lets tests and benchmarks force another.
#include <atomic>
#include <cstring>
#include <string>
#include <vector>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "cpu/kernels.h"

namespace fp4::cpu {
namespace {

std::vector<const InstructionSet*> detect_instruction_sets() {
  std::vector<const InstructionSet*> sets{&kPortable};
#if defined(__x86_64__)
  // The builtin also asks whether the system saves the registers; older compilers lack "f16c".
  unsigned eax, ebx, ecx, edx;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C)) {
    sets.push_back(&kAvx2);
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
      sets.push_back(&kAvx512);
  }
#endif
  return sets;
}

// Slowest first.
const std::vector<const InstructionSet*>& usable_instruction_sets() {
  static const auto sets = detect_instruction_sets();
  return sets;
}

std::atomic<const InstructionSet*> forced_instruction_set{nullptr};

const InstructionSet& current_instruction_set() {
  const InstructionSet* forced = forced_instruction_set.load();
  return forced ? *forced : *usable_instruction_sets().back();
}

}  // namespace

const Kernels& select_kernels(Format format) {
  const InstructionSet& set = current_instruction_set();
  return format == Format::nvfp4 ? set.nvfp4 : set.mxfp4;
}

#pragma GCC visibility push(default)
extern "C" {

const char* torch_fp4_cpu_isa() { return current_instruction_set().name; }

const char* torch_fp4_cpu_isas() {
  static const std::string names = [] {
    std::string joined;
    for (const InstructionSet* set : usable_instruction_sets())
      joined.append(joined.empty() ? "" : ",").append(set->name);
    return joined;
  }();
  return names.c_str();
}

// Null or "" restores the automatic choice. An unusable name changes nothing and gives false.
bool torch_fp4_force_cpu_isa(const char* name) {
  const InstructionSet* chosen = nullptr;
  if (name && *name) {
    for (const InstructionSet* set : usable_instruction_sets())
      if (std::strcmp(set->name, name) == 0) chosen = set;
    if (!chosen) return false;
  }
  forced_instruction_set.store(chosen);
  return true;
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace fp4::cpu
