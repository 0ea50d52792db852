#pragma once

#include <algorithm>
#include <vector>

namespace mezzo {

// `holds` is true of `all`. Returns some of them of which it is true too, and from which no one can be left out. It
// takes a few calls for each that stays, and it would rather keep early ones.
template <class T, class Predicate>
std::vector<T> fewest(std::vector<T> all, Predicate holds) {
  for (auto run = std::max<int64_t>(std::ssize(all) / 2, 1); run >= 1; run = run > 1 ? (run + 1) / 2 : 0) {
    for (int64_t end = std::ssize(all); end > 0; end -= run) {
      std::vector<T> rest = all;
      rest.erase(rest.begin() + std::max<int64_t>(end - run, 0), rest.begin() + end);
      if (holds(rest)) all = std::move(rest);
    }
  }
  return all;
}

}  // namespace mezzo
