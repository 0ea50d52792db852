#pragma once

#include <string_view>
#include <vector>

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

struct Node;

// Sees every op's result and every gradient, as they are made.
class Observer {
 public:
  virtual ~Observer() = default;
  virtual void on_forward(std::string_view op, const std::vector<Tensor>& inputs, const Tensor& output) = 0;
  // One that `node` has been sent, or one that it has computed.
  virtual void on_gradient(const Node& node, const Tensor& gradient, bool computed) = 0;
};

}  // namespace mezzo
