#include "mezzo/models/key_value_cache.h"

#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/attention/attention.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/index/index.h"
#include "mezzo/ops/shape/shape.h"
#include "mezzo/ops/softmax/softmax.h"

namespace mezzo {
namespace {

// Shapes change this rarely, since a GPU's libraries plan for each.
constexpr int64_t kCacheGrowth = 64;

void append_to(Tensor& stored, int64_t length, const Tensor& fresh) {
  const int64_t end = length + fresh.size(2);
  if (!stored.defined() || end > stored.size(2)) {
    const Tensor larger = Tensor::zeros({fresh.size(0), fresh.size(1), round_up(end, kCacheGrowth), fresh.size(3)},
                                        fresh.dtype(), fresh.device());
    if (length > 0) slice(larger, 2, 0, stored.size(2)).copy_from(stored);
    stored = larger;
  }
  slice(stored, 2, length, end).copy_from(fresh);
}

}  // namespace

Tensor KeyValueCache::attend(size_t block, const Tensor& queries, const Tensor& keys, const Tensor& values) {
  const NoGrad no_grad;
  entries_.resize(std::max(entries_.size(), block + 1));
  Entry& entry = entries_[block];
  require(length_ == 0 || (entry.keys.defined() && entry.keys.size(0) == keys.size(0)),
          "the cache is of another model, or of another number of rows than {}", keys.size(0));
  if (length_ == 0) entry = {};
  append_to(entry.keys, length_, keys.to(values.dtype()));
  append_to(entry.values, length_, values);
  if (const int64_t end = length_ + keys.size(2); queries.size(2) > 1)
    return attention(queries, slice(entry.keys, 2, 0, end), slice(entry.values, 2, 0, end),
                     {.causal = true, .lower_right = true});
  if (!mask_.defined()) {
    const Tensor places = arange(0, static_cast<double>(entry.keys.size(2)), 1, keys.device(), DType::kFloat32);
    mask_ = (places > static_cast<float>(length_)) * (2 * kMasked);
  }
  // The heads that share their keys become the rows of one, so that each key is read once.
  const Tensor grouped = reshape(queries, {keys.size(0), keys.size(1), -1, keys.size(3)});
  return reshape(attention(grouped, entry.keys, entry.values, {.mask = mask_}), queries.shape());
}

void KeyValueCache::advance(int64_t tokens) {
  length_ += tokens;
  mask_ = {};
}

}  // namespace mezzo
