#include "mezzo/framework/train/fed_steps.h"

#include <algorithm>
#include <cstring>
#include <ranges>

#include "mezzo/framework/optim/transaction.h"
#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/util/hash.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/util/thread_pool.h"

namespace mezzo {

class FedSteps::Ring final : public BatchSource {
 public:
  Ring(Transaction& transaction, int64_t size) : transaction_(transaction), entries_(size) {}

  void put(int64_t index, const std::map<std::string, Tensor>& batch, const std::vector<GroupSettings>& settings,
           CUstream_st* stream) {
    const Device device = transaction_.model().device();
    const auto given = std::views::values(batch);
    for (const Tensor& tensor : given)
      require(!tensor.device().is_cuda() || tensor.device() == device, "a batch on {} cannot train a model on {}",
              tensor.device().name(), device.name());
    std::optional<StreamScope> in_order;
    if (std::ranges::any_of(given, &Device::is_cuda, &Tensor::device)) in_order.emplace(device, stream);
    Entry& entry = at(index);
    entry = {{}, settings, 0, std::move(entry.staging)};
    entry.staging.resize(std::max(entry.staging.size(), batch.size()));
    for (size_t i = 0; const auto& [name, tensor] : batch) {
      entry.tensors[name] = copied(tensor, entry.staging[i++], device);
      entry.form = fold_hash(fold_hash(fold_hash(entry.form, name), tensor.dtype()), tensor.shape());
    }
  }

  Batch next() override {
    Batch batch;
    for (const auto& [name, kept] : at(described_++).tensors)
      batch.named[name] = tensor_to_feed(kept.shape(), kept.dtype(), kept.device());
    feed_step([this, batch] {
      const Entry& entry = at(next_++);
      for (const auto& [name, kept] : entry.tensors) batch[name].copy_from(kept);
      transaction_.retune(entry.settings);
    });
    return batch;
  }

  void seek(int64_t batch) override { described_ = next_ = batch; }
  int64_t batches_per_epoch() const override { return std::numeric_limits<int64_t>::max(); }
  std::string name_of_sample(int64_t, int64_t row) const override { return fmt::format("row {}", row); }

  uint64_t form_of_next(int64_t count) override {
    described_ = next_;
    uint64_t form = 0;
    for (int64_t i = 0; i < count; ++i) form = fold_hash(form, at(next_ + i).form);
    return form;
  }

 private:
  // Pinned memory, from which a GPU copies while the host goes on.
  struct Staging {
    std::shared_ptr<void> memory;
    int64_t bytes = 0;
  };

  struct Entry {
    std::map<std::string, Tensor> tensors;
    std::vector<GroupSettings> settings;
    uint64_t form = 0;
    std::vector<Staging> staging;
  };

  Entry& at(int64_t index) { return entries_[index % entries_.size()]; }

  // The host has seen a later step end before an entry is used again, so its last copy is done.
  static Tensor copied(const Tensor& given, Staging& staging, Device device) {
    if (given.device() == device) return copy_of(given);
    Tensor copy = Tensor::empty(given.shape(), given.dtype(), device);
    if (given.numel() == 0) return copy;
    if_cuda(device, [&](auto cuda) {
      if (staging.bytes < given.bytes()) staging = {pinned_memory(cuda, given.bytes()), given.bytes()};
      const auto* from = given.data<const char>();
      parallel_for(given.bytes(), 1 << 20, [&](int64_t begin, int64_t end) {
        std::memcpy(static_cast<char*>(staging.memory.get()) + begin, from + begin, end - begin);
      });
      queue_copy(cuda, copy.data(), staging.memory.get(), given.bytes());
    });
    return copy;
  }

  Transaction& transaction_;
  std::vector<Entry> entries_;
  int64_t next_ = 0;
  int64_t described_ = 0;  // runs ahead of that while a graph is being recorded
};

FedSteps::FedSteps(Optimizer optimizer, LossOfBatch loss, HealingOptions options)
    : optimizer_(std::move(optimizer)), loss_(std::move(loss)), options_(std::move(options)) {
  constexpr int64_t kLead = 3;
  constexpr int64_t kMostBatches = 1 << 16;
  require(options_.accumulate >= 1 && options_.accumulate <= kMostBatches, "accumulate must be 1 to {}, not {}",
          kMostBatches, options_.accumulate);
  options_.lead = optimizer_.transaction().model().device().is_cuda() ? kLead : 1;
  ring_ = std::make_unique<Ring>(optimizer_.transaction(), (options_.lead + 1) * options_.accumulate);
  start();
}

FedSteps::~FedSteps() = default;

void FedSteps::start() {
  fed_ = optimizer_.status().steps * options_.accumulate;
  step_.emplace(optimizer_, *ring_, loss_, options_);
}

void FedSteps::guarded(const std::function<void()>& work) {
  if (!step_) start();
  try {
    work();
  } catch (const Error&) {
    optimizer_.transaction().abandon();
    step_.reset();
    throw;
  }
}

void FedSteps::feed(const std::map<std::string, Tensor>& batch, const std::vector<GroupSettings>& settings,
                    CUstream_st* stream) {
  if (!step_) start();
  optimizer_.transaction().retune(settings);  // refuses bad ones now, and not at their step
  ring_->put(fed_, batch, settings, stream);
  ++fed_;
  if (waiting() == 0) guarded([&] { (*step_)(); });
}

StepStatus FedSteps::finish() {
  guarded([&] { step_->finish(); });
  return optimizer_.status();
}

}  // namespace mezzo
