// Plans as words.
#include "cuda/plan/descriptor.h"

namespace fp4::cuda {
namespace {

// A word such as "rows=128".
struct Setting {
  std::string_view prefix;
  int64_t (*of)(const Plan&);
};

constexpr Setting kSettings[] = {
    {"rows=", [](const Plan& plan) -> int64_t { return plan.tile.rows; }},
    {"tokens=", [](const Plan& plan) -> int64_t { return plan.tile.tokens; }},
    {"k_split=", [](const Plan& plan) -> int64_t { return plan.k_split; }},
    {"blocks=", [](const Plan& plan) -> int64_t { return plan.blocks; }},
    {"x_pass=", [](const Plan& plan) -> int64_t { return plan.x_pass; }},
    {"share_x=", [](const Plan& plan) -> int64_t { return plan.share_x; }},
    {"w_pass=", [](const Plan& plan) -> int64_t { return plan.w_pass; }}};

std::string describe(const Plan& plan, std::span<const Setting> settings) {
  std::string text = descriptor_of(plan.kernel).name;
  for (const Setting& each : settings)
    text.append(" ").append(each.prefix).append(std::to_string(each.of(plan)));
  return text;
}

}  // namespace

std::string describe(const Plan& plan) { return describe(plan, kSettings); }

std::vector<std::string> list_kernels(const Card& card, bool for_fp8_weights) {
  std::vector<std::string> names;
  for (size_t index = 0; index < std::size(kDescriptors); ++index) {
    const Descriptor& kernel = *kDescriptors[index];
    if (!kernel.runs_on(card) || !kernel.takes(for_fp8_weights)) continue;
    if (kernel.tiles.empty()) names.push_back(kernel.name);
    for (Tile tile : kernel.tiles) {
      if (for_fp8_weights && Kernel(index) == Kernel::mma_async && !async_takes(tile, Dtype::e4m3))
        continue;
      names.push_back(describe({Kernel(index), tile, 0, 0}, std::span(kSettings).first(2)));
    }
  }
  return names;
}

}  // namespace fp4::cuda
