#include "mezzo/framework/train/evaluate.h"
#include <algorithm>
#include <cmath>

#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/module/model_state.h"
#include "mezzo/framework/numerics/histogram.h"
#include "mezzo/framework/runtime/device/overflow_flag.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/train/scores.h"

namespace mezzo {
namespace {

struct Answer {
  int64_t batch;
  Tensor outputs;
  Tensor labels;
  Tensor loss;
  std::function<bool()> has_overflowed;
  int64_t rows;
};

// Fills in the outputs and the loss, or one of them.
using Question = std::function<void(const Batch&, Answer&)>;

Answer answer_for(const Question& question, Device device, int64_t index, const Batch& batch, bool in_fp32) {
  const Scoped wide(everything_in_fp32(), in_fp32 || everything_in_fp32());
  finish_pending_work();
  const OverflowScope overflows(device);
  Answer answer{index, {}, batch.labels, {}, overflows.reader(), batch.size()};
  question(batch, answer);
  check_if_unchecked(answer.outputs);
  check_if_unchecked(answer.loss);
  finish_pending_work();
  return answer;
}

void add_to(Scores& scores, const Answer& answer, double loss, bool is_multi_label, const OutputWatcher& watcher) {
  if (!answer.outputs.defined()) return scores.add_others(answer.rows, loss);
  const Tensor& labels = answer.labels;
  const bool has_classes = labels.dtype() == DType::kInt32 && labels.rank() == 1;
  const std::vector<float> outputs =
      has_classes || is_multi_label || watcher ? answer.outputs.values() : std::vector<float>();
  if (watcher) watcher(answer.batch, outputs);
  if (has_classes) return scores.add_classes(outputs, labels.values(), loss);
  is_multi_label ? scores.add_label_sets(outputs, labels.values(), labels.size(0), loss)
                 : scores.add_others(labels.size(0), loss);
}

// Classes mark the rows that fill a batch up. Other targets cannot, so those rows go.
Batch next_of(BatchSource& loader, int64_t index) {
  Batch batch = loader.next();
  const std::optional<int64_t> rows = loader.rows_in(index);
  for (Tensor* tensor : {&batch.images, &batch.labels}) {
    if (!rows || !batch.labels.defined() || batch.labels.dtype() == DType::kInt32) break;
    Shape shape = tensor->shape();
    shape[0] = *rows;
    *tensor = tensor->alias(shape);
  }
  return batch;
}

}  // namespace

EvaluationMode::EvaluationMode(Module& model) {
  model.visit([&](Module& module) { modes_.emplace_back(&module, module.is_training()); });
  model.eval();
}

EvaluationMode::~EvaluationMode() {
  for (const auto& [module, training] : modes_) module->train(training);
}

namespace {

Evaluation evaluate_by(const Question& question, Module& model, BatchSource& loader, const Group& group,
                       const OutputWatcher& watcher) {
  // The host reads answers late, so that the device runs ahead. It holds no more of them than this.
  constexpr size_t kMaxAnswers = 32;
  constexpr int64_t kMaxBytes = 4 << 20;
  const EvaluationMode mode(model);
  const NoGrad no_grad;
  const LossScope sites(model);
  Scores scores;
  std::optional<int64_t> first_bad_batch;
  const auto count = [&](const Answer& answer) {
    const double value = answer.has_overflowed() ? NAN : answer.loss.item();
    if (!std::isfinite(value) && !first_bad_batch) first_bad_batch = answer.batch;
    add_to(scores, answer, value, loader.is_multi_label(), watcher);
  };
  std::vector<Answer> answers;
  std::vector<int64_t> overflowed;
  loader.seek(0);
  for (int64_t index = 0, bytes = 0; index < loader.batches_per_epoch(); ++index) {
    const Answer& latest =
        answers.emplace_back(answer_for(question, model.device(), index, next_of(loader, index), false));
    for (const Tensor& held : {latest.outputs, latest.labels}) bytes += held.defined() ? held.bytes() : 0;
    if (answers.size() < kMaxAnswers && bytes < kMaxBytes && index + 1 < loader.batches_per_epoch()) continue;
    for (const Answer& answer : std::exchange(answers, {}))
      answer.has_overflowed() ? overflowed.push_back(answer.batch) : count(answer);
    bytes = 0;
  }
  for (const int64_t index : overflowed) {
    loader.seek(index);
    const Answer answer = answer_for(question, model.device(), index, next_of(loader, index), true);
    count(answer);
    if (!answer.has_overflowed()) ++scores.widened_batches;
  }
  Evaluation totals = scores.total(group);
  totals.first_bad_batch = first_bad_batch;
  return totals;
}

}  // namespace

Evaluation evaluate(Module& model, BatchSource& loader, const LossFunction& loss, const Group& group,
                    const OutputWatcher& watcher, const Answering& answering) {
  const auto question = [&](const Batch& batch, Answer& answer) {
    answer.outputs = answering ? answering(model, batch.images) : model(batch.images);
    answer.loss = loss(answer.outputs, batch.labels);
  };
  return evaluate_by(question, model, loader, group, watcher);
}

Evaluation evaluate(Module& model, BatchSource& loader, const LossOfBatch& loss, const Group& group) {
  return evaluate_by([&](const Batch& batch, Answer& answer) { answer.loss = loss(batch); }, model, loader, group, {});
}

std::vector<Tensor> infer_all(Module& model, const std::function<std::vector<Tensor>()>& run, Wording wording) {
  const EvaluationMode mode(model);
  const NoGrad no_grad;
  std::vector<Tensor> outputs;
  const Question question = [&](const Batch&, Answer&) { std::ranges::for_each(outputs = run(), check_if_unchecked); };
  const auto has_nan = [](const Tensor& output) {
    return is_floating(output.dtype()) && histogram_of(output).nans > 0;
  };
  for (const bool in_fp32 : {false, true}) {
    if (!answer_for(question, model.device(), 0, {}, in_fp32).has_overflowed() &&
        std::ranges::none_of(outputs, has_nan))
      return outputs;
  }
  const std::optional<Blame> blame = model.store() ? find_blame(model, [&] { return run().front(); }) : std::nullopt;
  fail<Diverged>("the model's output is not finite. {}", blame ? blame->message(wording) : "");
}

Inference infer(Module& model, const Tensor& inputs, Wording wording) {
  int runs = 0;
  const std::vector<Tensor> outputs = infer_all(model, [&] { return ++runs, std::vector{model(inputs)}; }, wording);
  return {outputs.front(), runs > 1};
}

}  // namespace mezzo
