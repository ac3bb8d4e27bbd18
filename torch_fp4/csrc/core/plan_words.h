// A GPU plan is described by words, such as "mma rows=32 k_split=4". Forcing some words makes each
// back end prefer the plans whose description has them all.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace fp4 {

using PlanWords = std::vector<std::string>;

PlanWords split_words(std::string_view text);

bool has_words(std::string_view description, const PlanWords& words);

// Whether one of the descriptions has this word, or has it with another number.
bool is_plan_word(std::string_view word, std::span<const std::string> descriptions);

// For every thread. No words end the forcing.
void force_words(PlanWords words);
PlanWords forced_words();

}  // namespace fp4
