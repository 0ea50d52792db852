#pragma once

#include "mezzo/framework/runtime/execution.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {

// What a kernel found beside its result, such as sums, and what a later op would need a pass of its own for. It hangs
// on the tensor's memory until that is written.

template <class T>
void attach(const Tensor& x, T by_product) {
  if (!execution().fuse || x.impl().byte_offset != 0 || is_shared(x)) return;
  auto& all = x.impl().storage->by_products;
  std::erase_if(all, [](const auto& entry) { return entry.first.type() == typeid(T); });
  all.emplace_back(std::move(by_product), x.numel());
}

// Null unless x has one, of all its elements.
template <class T>
T* by_product_of(const Tensor& x) {
  for (auto& [by_product, count] : x.impl().storage->by_products) {
    if (T* found = std::any_cast<T>(&by_product); found != nullptr && count == x.numel() && x.impl().byte_offset == 0)
      return found;
  }
  return nullptr;
}

}  // namespace mezzo
