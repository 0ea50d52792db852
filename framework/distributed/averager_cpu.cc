#include <span>

#include "mezzo/framework/distributed/averager.h"

namespace mezzo {
namespace {

class MpiAverager final : public Averager {
 public:
  explicit MpiAverager(std::shared_ptr<World> world) : world_(std::move(world)) {}

  void start(const Tensor& values) override {
    const auto ranks = static_cast<float>(world_->shard.ranks);
    for (float& value : std::span(values.data<float>(), values.numel())) value /= ranks;
    world_->start_sum(values);
  }
  void start_gather(const std::vector<Tensor>& parts) override {
    for (int rank = 0; rank < std::ssize(parts); ++rank) world_->start_broadcast(parts[rank], rank);
  }
  void finish() override { world_->finish(); }

 private:
  std::shared_ptr<World> world_;
};

}  // namespace

std::unique_ptr<Averager> make_averager(Cpu, std::shared_ptr<World> world) {
  return std::make_unique<MpiAverager>(std::move(world));
}

}  // namespace mezzo
