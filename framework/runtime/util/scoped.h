#pragma once

#include <utility>

namespace mezzo {

// Gives a variable another value until the end of the scope.
template <class T>
class [[nodiscard]] Scoped {
 public:
  Scoped(T& variable, T value) : variable_(variable), previous_(std::exchange(variable, std::move(value))) {}
  ~Scoped() { variable_ = std::move(previous_); }
  Scoped(const Scoped&) = delete;
  Scoped& operator=(const Scoped&) = delete;

 private:
  T& variable_;
  T previous_;
};

}  // namespace mezzo
