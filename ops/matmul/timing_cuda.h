#pragma once

#include <functional>
#include <string>
#include <vector>

namespace mezzo {

// Which of several ways to do one thing is the fastest on this GPU. The answer is kept on disk under `problem`. Where
// nothing may be timed, it is the first.
size_t fastest_of(const std::string& problem, const std::vector<std::function<void()>>& ways);

}  // namespace mezzo
