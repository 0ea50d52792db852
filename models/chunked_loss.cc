// Each chunk's logits are made in backward, where its loss and gradient are found in one pass. So the head still costs
// three matmuls, unless somebody reads the loss before backward.

#include "mezzo/models/chunked_loss.h"

#include <algorithm>
#include "mezzo/framework/amp/op_interior.h"
#include "mezzo/framework/autograd/node.h"
#include "mezzo/framework/graph/node.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/matmul/matmul.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {
namespace {

class LossChunk {
 public:
  LossChunk(Tensor x, Tensor weight, Tensor labels, const CrossEntropyOptions& options)
      : x_(std::move(x)), weight_(std::move(weight)), labels_(std::move(labels)), options_(options) {
    options_.sum = true;
    if (thread_context().policy != nullptr) policy_ = *thread_context().policy;
  }

  // In the layer and precision that it was made in.
  Tensor run(bool records) {
    Context& context = thread_context();
    const Scoped label(context.work, label_);
    const Scoped sites(context.sites, sites_);
    const Scoped model(context.model, model_);
    const Scoped recording(context.recording, records);
    const PrecisionScope precision(policy_);
    const ExecutionScope options(execution_);
    Tensor loss = cross_entropy(linear(x_, weight_), labels_, options_);
    if (records) x_ = weight_ = {};
    total_ = loss.detach();
    return loss;
  }

  Tensor total() { return total_.defined() ? total_ : run(false); }

 private:
  Tensor x_;
  Tensor weight_;
  Tensor labels_;
  CrossEntropyOptions options_;
  Tensor total_;
  WorkLabel label_ = thread_context().work;
  LayerSites* sites_ = thread_context().sites;
  ModelState* model_ = thread_context().model;
  PrecisionPolicy policy_;
  ExecutionOptions execution_ = execution();
};

struct ChunkedLossTask {
  Tensor compute() const {
    std::vector<Tensor> totals;
    totals.reserve(chunks.size());
    for (const auto& chunk : chunks) totals.push_back(chunk->total());
    const OpInterior interior;
    Tensor sum = totals.front();
    for (size_t i = 1; i < totals.size(); ++i) sum = sum + totals[i];
    return copy_of(sum / count);
  }

  std::vector<std::shared_ptr<LossChunk>> chunks;
  Tensor count;
};

// Backward computes its gradient at once. One that stayed pending would keep its chunk's logits.
Tensor with_eager_gradient(const Tensor& x) {
  if (!is_recording(x)) return x;
  return record("linear", x, {x}, [](Gradients& gradients) {
    materialize(gradients.of_output());
    gradients.set(0, gradients.of_output());
  });
}

Tensor loss_in_chunks(const Tensor& x, const Tensor& weight, const Tensor& labels, const CrossEntropyOptions& options,
                      int64_t rows_at_once) {
  const DType dtype = types_for(Op::kLinear, {x, weight}).input;
  const Tensor rows = cast(x, dtype);
  Tensor matrix = cast(weight, dtype);
  materialize(rows);
  const Tensor one = Tensor::full({}, 1, DType::kFloat32, x.device());
  ChunkedLossTask task{
      .count = options.sum ? one : maximum(round(counted_share(labels, options) * static_cast<float>(x.size(0))), one)};
  std::vector<Tensor> entries;
  for (int64_t begin = 0; begin < x.size(0); begin += rows_at_once) {
    const int64_t end = std::min(begin + rows_at_once, x.size(0));
    const Tensor part = with_eager_gradient(slice(rows, 0, begin, end));
    matrix = with_eager_gradient(matrix);  // a chain, so that its gradient is a running sum
    const auto chunk =
        task.chunks.emplace_back(std::make_shared<LossChunk>(part, matrix, slice(labels, 0, begin, end), options));
    const uint64_t start = end_of_tape();
    entries.push_back(
        record_recomputed(record("linear", one, {part, matrix}, {}), start, [chunk] { return chunk->run(true); }));
  }
  const Tensor loss = add_task(task, one, {.runs_in_backward = true});
  if (std::ranges::none_of(entries, is_recording)) materialize(loss);
  return record(name_of(Op::kCrossEntropy), loss, entries,
                [count = task.count, chunks = entries.size()](Gradients& gradients) {
                  const OpInterior interior;
                  const Tensor share = copy_of(gradients.of_output() / count);
                  for (size_t i = 0; i < chunks; ++i) gradients.set(i, share);
                });
}

}  // namespace

Tensor linear_cross_entropy(const Tensor& x, const Tensor& weight, const Tensor& labels,
                            const CrossEntropyOptions& options, int64_t rows_at_once) {
  require(x.rank() >= 2 && weight.rank() == 2 && !is_floating(labels.dtype()) && rows_at_once >= 0 &&
              labels.shape() == Shape(x.shape().begin(), x.shape().end() - 1),
          "linear_cross_entropy: {}, {} and {} must be [..., in], [classes, in] and integers [...]", x.shape(),
          weight.shape(), labels.shape());
  constexpr int64_t kRowMultiple = 64;
  if (rows_at_once == 0) {
    const int64_t chunks = ceil_div(labels.numel() * weight.size(0), int64_t{1} << (is_recording(weight) ? 29 : 27));
    rows_at_once = round_up(ceil_div(labels.numel(), std::max<int64_t>(chunks, 1)), kRowMultiple);
  }
  // Blame looks at each op as it runs.
  const Context& context = thread_context();
  if (labels.numel() <= rows_at_once || context.observer != nullptr || (context.recording && !context.may_recompute))
    return cross_entropy(linear(x, weight), labels, options);
  return loss_in_chunks(reshape(x, {labels.numel(), x.size(-1)}), weight, reshape(labels, {-1}), options, rows_at_once);
}

}  // namespace mezzo
