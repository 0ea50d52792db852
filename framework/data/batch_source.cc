#include "mezzo/framework/data/batch_source.h"

#include <optional>
#include <ranges>

#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/memory/allocation.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {

const Tensor& Batch::operator[](const std::string& name) const {
  require(named.contains(name), "the batch has no tensor named {:?}; it has {}", name, std::views::keys(named));
  return named.at(name);
}

int64_t Batch::size() const {
  const Tensor first = images.defined() ? images : labels.defined() || named.empty() ? labels : named.begin()->second;
  return first.defined() && first.rank() > 0 ? first.size(0) : 0;
}

std::string BatchSource::name_of_sample(int64_t batch, int64_t row) const {
  return fmt::format("row {} of batch {}", row, batch);
}

void check_shard(Shard shard, int64_t count, int64_t batch_size, bool shuffle) {
  require(shard.rank >= 0 && shard.rank < shard.ranks, "there is no rank {} of {}", shard.rank, shard.ranks);
  require(!shuffle || batch_size <= count / shard.ranks,
          "a batch of {} on each of {} ranks needs more than the {} samples", batch_size, shard.ranks, count);
}

Tensor tensor_to_feed(Shape shape, DType dtype, Device device) {
  std::optional<Scoped<std::shared_ptr<MemoryPool>>> apart;
  if (capturing() && device.is_cuda()) apart.emplace(current_pool(device), make_pool(device));
  return Tensor::empty(std::move(shape), dtype, device);
}

}  // namespace mezzo
