#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// The keys and values of the tokens that a language model has read so far, for each of its blocks.
class KeyValueCache {
 public:
  int64_t length() const { return length_; }

  // Stores the keys and values of the next tokens, and gives their causal attention over all. It makes no gradient.
  Tensor attend(size_t block, const Tensor& queries, const Tensor& keys, const Tensor& values);
  // Once every block has seen those tokens.
  void advance(int64_t tokens);

 private:
  struct Entry {
    Tensor keys;
    Tensor values;
  };

  std::vector<Entry> entries_;
  int64_t length_ = 0;
  Tensor mask_;  // of the room that is still empty, for one new token
};

}  // namespace mezzo
