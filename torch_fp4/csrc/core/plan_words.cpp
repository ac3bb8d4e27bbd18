#include "core/plan_words.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <sstream>

namespace fp4 {
namespace {

// Turns "rows=128" into "rows=0", and leaves any other kind of word as it is.
std::string without_number(std::string_view word) {
  const size_t last = word.find_last_not_of("0123456789");
  const bool has_number = last != word.npos && word[last] == '=' && last + 1 < word.size();
  return has_number ? std::string(word.substr(0, last + 1)) + "0" : std::string(word);
}

std::atomic<bool> is_forced;  // spares other calls the lock
std::mutex forced_mutex;
PlanWords forced;

}  // namespace

PlanWords split_words(std::string_view text) {
  PlanWords words;
  std::istringstream stream{std::string(text)};
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

bool has_words(std::string_view description, const PlanWords& words) {
  const std::string padded = std::string(" ").append(description).append(" ");
  return std::ranges::all_of(words, [&](const std::string& word) {
    return padded.find(std::string(" ").append(word).append(" ")) != padded.npos;
  });
}

bool is_plan_word(std::string_view word, std::span<const std::string> descriptions) {
  for (const std::string& description : descriptions)
    for (const std::string& known : split_words(description))
      if (without_number(known) == without_number(word)) return true;
  return false;
}

void force_words(PlanWords words) {
  const std::lock_guard lock(forced_mutex);
  forced = std::move(words);
  is_forced = !forced.empty();
}

PlanWords forced_words() {
  if (!is_forced) return {};
  const std::lock_guard lock(forced_mutex);
  return forced;
}

}  // namespace fp4
