// Plans as words: to print one, and to force one.
#include <atomic>
#include <iterator>
#include <mutex>
#include <set>
#include <sstream>

#include "cuda/plan/plan.h"

namespace fp4::cuda {
namespace {

constexpr const char* kKernelNames[] = {"gemv",  "skinny",       "tiny",     "mma",
                                        "wgmma", "wgmma_direct", "wgmma_fp8"};

std::string name_of(Kernel kernel, Tile tile) {
  return std::string(kKernelNames[int(kernel)]) + " rows=" + std::to_string(tile.rows) +
         " tokens=" + std::to_string(tile.tokens);
}

using Words = std::set<std::string>;

Words split(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

bool is_setting(const std::string& word) {
  const size_t digits = word.find('=') + 1;
  return split("rows= tokens= k_split= blocks= x_pass= share_x=")
             .contains(word.substr(0, digits)) &&
         digits < word.size() && word.find_first_not_of("0123456789", digits) == word.npos;
}

std::atomic<bool> is_forced;  // spares other calls the lock
std::mutex forced_mutex;
Words forced_words;

}  // namespace

std::string describe(const Plan& plan) {
  return name_of(plan.kernel, plan.tile) + " k_split=" + std::to_string(plan.k_split) +
         " blocks=" + std::to_string(plan.blocks) + " x_pass=" + std::to_string(plan.x_pass) +
         " share_x=" + std::to_string(plan.share_x);
}

std::vector<std::string> list_kernels(int capability) {
  std::vector<std::string> names = {kKernelNames[int(Kernel::gemv)]};
  for (Tile tile : kTinyTiles) names.push_back(name_of(Kernel::tiny, tile));
  for (Tile tile : kMmaTiles) names.push_back(name_of(Kernel::mma, tile));
  if (capability != 90) return names;
  names.push_back(kKernelNames[int(Kernel::skinny)]);
  for (Tile tile : kWgmmaTiles) names.push_back(name_of(Kernel::wgmma, tile));
  for (Tile tile : kWgmmaDirectTiles) names.push_back(name_of(Kernel::wgmma_direct, tile));
  for (Tile tile : kWgmmaFp8Tiles) names.push_back(name_of(Kernel::wgmma_fp8, tile));
  return names;
}

bool force_plan(const std::string& text) {
  const Words words = split(text);
  for (const std::string& word : words)
    if (!is_setting(word) && !std::ranges::count(kKernelNames, word)) return false;
  const std::lock_guard lock(forced_mutex);
  forced_words = words;
  is_forced = !words.empty();
  return true;
}

std::optional<Plan> forced_plan(const Product& p, const Card& card) {
  if (!is_forced) return {};
  const std::lock_guard lock(forced_mutex);
  std::optional<Plan> best;
  for (const Plan& plan : candidate_plans(p, card)) {
    if (std::ranges::includes(split(describe(plan)), forced_words) &&
        (!best || estimate_us(p, plan, card) < estimate_us(p, *best, card)))
      best = plan;
  }
  return best;
}

}  // namespace fp4::cuda
