#pragma once

#include <functional>
#include <string>
#include <vector>

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Which of several ways to do one thing is the fastest on this GPU. The answer is kept on disk under `problem`. Where
// nothing may be timed, it is the first. The last may be slower by the share `bonus_of_last`.
size_t fastest_of(const std::string& problem, const std::vector<std::function<void()>>& ways, double bonus_of_last = 0);

// What a planned GPU does in place of one.
void plan_library_call(std::string_view library, const std::vector<Tensor>& operands);

}  // namespace mezzo
