#include "mezzo/framework/data/samples.h"

#include <algorithm>
#include <ranges>
#include "mezzo/framework/data/sampling.h"
#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/util/hash.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

using Tensors = std::map<std::string, Tensor>;
using Shapes = std::map<std::string, Shape>;

Tensors tensors_of(Sample sample, int64_t index) {
  Tensors all = std::move(sample.named);
  require(!all.contains("input") && !all.contains("target"),
          "sample {}: a named tensor cannot be called input or target", index);
  if (sample.input.defined()) all["input"] = sample.input;
  if (sample.target.defined()) all["target"] = sample.target;
  require(!all.empty(), "sample {} needs an input, a target or a named tensor", index);
  return all;
}

}  // namespace

class SampleLoader::Reader {
 public:
  Reader(Samples all, Device where, const SampleLoaderOptions& options)
      : samples(std::move(all)),
        sampling{samples.count, options.batch_size, options.seed, options.shuffle, false, options.shard},
        device(where) {
    require(samples.count >= 1 && samples.read,
            "a set of samples needs a count of 1 or more, and a function to read one");
    require(options.batch_size >= 1 && (!options.shuffle || options.batch_size <= samples.count),
            "the batch size must be from 1 to the {} samples, not {}", samples.count, options.batch_size);
    check_shard(options.shard, samples.count, options.batch_size, options.shuffle);
    first = tensors_of(samples.read(0, 0), 0);
    std::ranges::sort(samples.lengths);
    require(samples.padding.empty() == samples.lengths.empty(), "padded samples need both `padding` and `lengths`");
    for (const auto& [name, value] : samples.padding)
      require(first.contains(name) && first.at(name).rank() > 0, "the samples have no {:?} with an axis to pad", name);
  }

  // Ranks agree on it, since all of them must record a step or none.
  Shapes shapes_of(int64_t batch) {
    Shapes shapes;
    for (const auto& [name, one] : first) {
      // Classes make a vector, as cross_entropy() takes them.
      const bool is_class = name == "target" && (one.dtype() == DType::kInt32 || one.dtype() == DType::kInt64) &&
                            one.numel() == 1 && !samples.padding.contains(name);
      Shape& shape = shapes[name] = is_class ? Shape() : one.shape();
      shape.insert(shape.begin(), size_of_batch(sampling, batch));
      if (samples.padding.contains(name))
        shape[1] = *std::ranges::lower_bound(samples.lengths, prepared(batch).longest[name]);
    }
    return shapes;
  }

  void fill(const Tensors& batch) {
    const Shapes shapes = shapes_of(next);
    const std::vector<Tensors> rows = std::move(prepared(next).rows);
    prepared_.erase(next++);
    unfilled = 0;
    for (const auto& [name, tensor] : batch) {
      require(tensor.shape() == shapes.at(name),
              "this batch's {} is {}, and the step was recorded for {}; call it with form_of_next()", name,
              shapes.at(name), tensor.shape());
      const Tensor stacked =
          Tensor::full(tensor.shape(), samples.padding.contains(name) ? samples.padding.at(name) : 0, tensor.dtype());
      for (int64_t place = 0; place < tensor.size(0); ++place)
        rows[place].at(name).read_bytes(stacked.data<std::byte>() + place * (tensor.bytes() / tensor.size(0)));
      tensor.write_bytes(stacked.data());
    }
  }

  void seek(int64_t batch) {
    next = batch;
    unfilled = 0;
    prepared_.clear();
  }

  Samples samples;
  Sampling sampling;
  Device device;
  Tensors first;
  int64_t next = 0;
  int64_t unfilled = 0;

 private:
  struct Prepared {
    std::vector<Tensors> rows;
    std::map<std::string, int64_t> longest;
  };

  static int64_t size_of_batch(const Sampling& of, int64_t batch) {
    return std::min(of.batch_size, of.count - of.first_place_of(batch));
  }

  Prepared& prepared(int64_t batch) {
    if (prepared_.contains(batch)) return prepared_.at(batch);
    // Reading is the host's work, also where a step that is being recorded asks for it.
    const Scoped<bool> on_host(thread_context().capturing, false);
    const OutsideGraph no_op;
    Prepared fresh;
    for (Sampling theirs = sampling; const int rank : std::views::iota(0, sampling.shard.ranks)) {
      theirs.shard.rank = rank;
      const bool is_own = rank == sampling.shard.rank;
      for (int64_t place = 0;
           (is_own || (sampling.shuffle && !samples.padding.empty())) && place < size_of_batch(theirs, batch);
           ++place) {
        Tensors row = read(theirs.draw(batch, place).image, batch / sampling.batches_per_epoch());
        for (const auto& [name, value] : samples.padding)
          fresh.longest[name] = std::max(fresh.longest[name], row.at(name).size(0));
        if (is_own) fresh.rows.push_back(std::move(row));
      }
    }
    return prepared_[batch] = std::move(fresh);
  }

  Tensors read(int64_t index, int64_t epoch) const {
    Tensors row = tensors_of(samples.read(index, epoch), index);
    require(std::ranges::equal(std::views::keys(row), std::views::keys(first)),
            "sample {} has {}, where sample 0 has {}", index, std::views::keys(row), std::views::keys(first));
    for (auto& [name, tensor] : row) {
      const Tensor& like = first.at(name);
      Shape shape = like.shape();
      if (samples.padding.contains(name) && tensor.rank() == like.rank()) {
        shape[0] = tensor.size(0);
        require(shape[0] <= samples.lengths.back(), "sample {}'s {} has {} rows, and the longest of `lengths` is {}",
                index, name, shape[0], samples.lengths.back());
      }
      require(tensor.shape() == shape && tensor.dtype() == like.dtype(),
              "sample {} has a tensor of {} {}, where sample 0 has {} {}", index, name_of(tensor.dtype()),
              tensor.shape(), name_of(like.dtype()), like.shape());
      tensor = copy_of(tensor);  // the function may fill the same memory again
    }
    return row;
  }

  std::map<int64_t, Prepared> prepared_;
};

SampleLoader::SampleLoader(Samples samples, Device device, const SampleLoaderOptions& options)
    : reader_(std::make_shared<Reader>(std::move(samples), device, options)) {}

Batch SampleLoader::next() {
  const Sampling& sampling = reader_->sampling;
  require(batches_per_epoch() > 0, "next: this rank has no batch");
  if (!sampling.shuffle && sampling.count % sampling.batch_size != 0 && sampling.count > sampling.batch_size)
    forbid_in_capture("ending an epoch with a smaller batch");
  // While a graph is being recorded nothing is filled, so each call is for a later batch.
  Tensors all;
  for (const auto& [name, shape] : reader_->shapes_of(reader_->next + reader_->unfilled++))
    all[name] = tensor_to_feed(shape, reader_->first.at(name).dtype(), reader_->device);
  feed_step([reader = reader_, all] { reader->fill(all); });
  const auto take = [&](const char* name) { return all.contains(name) ? all.extract(name).mapped() : Tensor(); };
  return {take("input"), take("target"), all};
}

uint64_t SampleLoader::form_of_next(int64_t count) {
  uint64_t form = 0;
  for (int64_t i = 0; i < count && !reader_->samples.padding.empty(); ++i) {
    for (const auto& [name, shape] : reader_->shapes_of(reader_->next + i)) form = fold_hash(form, shape);
  }
  return form;
}

void SampleLoader::seek(int64_t batch) {
  forbid_in_capture("seek");
  require(batch >= 0, "seek: {} is not a batch", batch);
  reader_->seek(batch);
}

int64_t SampleLoader::batches_per_epoch() const { return reader_->sampling.batches_per_epoch(); }

std::string SampleLoader::name_of_sample(int64_t batch, int64_t row) const {
  return fmt::format("sample {}", reader_->sampling.draw(batch, row).image);
}

}  // namespace mezzo
