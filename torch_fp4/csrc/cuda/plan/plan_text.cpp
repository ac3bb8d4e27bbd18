// Plans as words: to print one, and to force one.
#include <atomic>
#include <charconv>
#include <mutex>
#include <sstream>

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
    {"share_x=", [](const Plan& plan) -> int64_t { return plan.share_x; }}};

std::string describe(const Plan& plan, std::span<const Setting> settings) {
  std::string text = descriptor_of(plan.kernel).name;
  for (const Setting& each : settings)
    text.append(" ").append(each.prefix).append(std::to_string(each.of(plan)));
  return text;
}

using Condition = std::function<bool(const Plan&)>;

// Nothing, if no description has such a word.
Condition parse(std::string_view word) {
  for (const Descriptor* kernel : kDescriptors)
    if (word == kernel->name)
      return [=](const Plan& plan) { return &descriptor_of(plan.kernel) == kernel; };
  for (const Setting& each : kSettings) {
    if (!word.starts_with(each.prefix)) continue;
    uint64_t value;
    const char* end = word.data() + word.size();
    const auto [stop, error] = std::from_chars(word.data() + each.prefix.size(), end, value);
    if (error == std::errc() && stop == end)
      return [=](const Plan& plan) { return uint64_t(each.of(plan)) == value; };
  }
  return nullptr;
}

std::atomic<bool> is_forced;  // spares other calls the lock
std::mutex forced_mutex;
std::vector<Condition> forced_conditions;

}  // namespace

std::string describe(const Plan& plan) { return describe(plan, kSettings); }

std::vector<std::string> list_kernels(const Card& card) {
  std::vector<std::string> names;
  for (size_t index = 0; index < std::size(kDescriptors); ++index) {
    const Descriptor& kernel = *kDescriptors[index];
    if (!kernel.runs_on(card)) continue;
    if (kernel.tiles.empty()) names.push_back(kernel.name);
    for (Tile tile : kernel.tiles)
      names.push_back(describe({Kernel(index), tile, 0, 0}, std::span(kSettings).first(2)));
  }
  return names;
}

bool force_plan(const std::string& words) {
  std::vector<Condition> conditions;
  std::istringstream stream(words);
  for (std::string word; stream >> word;)
    if (!conditions.emplace_back(parse(word))) return false;
  const std::lock_guard lock(forced_mutex);
  forced_conditions = conditions;
  is_forced = !conditions.empty();
  return true;
}

std::optional<Plan> forced_plan(const Product& p, const Card& card) {
  if (!is_forced) return {};
  const std::lock_guard lock(forced_mutex);
  const auto us = [&](const Plan& plan) { return float(estimate_us(p, plan, card, Costs())); };
  std::optional<Plan> best;
  for (const Plan& plan : candidate_plans(p, card)) {
    const auto holds = [&](const Condition& condition) { return condition(plan); };
    if (std::ranges::all_of(forced_conditions, holds) && (!best || us(plan) < us(*best)))
      best = plan;
  }
  return best;
}

}  // namespace fp4::cuda
