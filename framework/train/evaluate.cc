#include "mezzo/framework/train/evaluate.h"
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <span>

#include "mezzo/framework/autograd/sight.h"
#include "mezzo/framework/module/model_state.h"
#include "mezzo/framework/numerics/census.h"
#include "mezzo/framework/runtime/overflow_flag.h"
#include "mezzo/framework/runtime/require.h"

namespace mezzo {
namespace {

struct Answer {
  int64_t batch;
  Tensor outputs;
  Tensor labels;
  Tensor loss;
  std::function<bool()> has_overflowed;
};

// With no loss function, the outputs alone.
Answer answer_for(Module& model, int64_t index, const Batch& batch, const LossFunction& loss, bool in_fp32) {
  const Scoped wide(everything_in_fp32(), in_fp32 || everything_in_fp32());
  finish_pending_work();
  const OverflowScope overflows(batch.images.device());
  Answer answer{index, model(batch.images), batch.labels, {}, overflows.reader()};
  if (loss) answer.loss = loss(answer.outputs, batch.labels);
  check_if_unchecked(answer.outputs);
  check_if_unchecked(answer.loss);
  finish_pending_work();
  return answer;
}

// An output with a NaN in it is no guess at all.
bool is_right(std::span<const float> scores, float label) {
  return std::ranges::none_of(scores, [](float score) { return std::isnan(score); }) &&
         static_cast<float>(std::ranges::max_element(scores) - scores.begin()) == label;
}

void add_totals(const Answer& answer, Evaluation& totals) {
  const double loss = answer.has_overflowed() ? NAN : answer.loss.item();
  if (!std::isfinite(loss) && !totals.first_bad_batch) totals.first_bad_batch = answer.batch;
  if (answer.labels.dtype() != DType::kInt32 || answer.labels.rank() != 1) {
    totals.top1 = NAN;
    totals.loss += loss * static_cast<double>(answer.labels.size(0));
    totals.images += answer.labels.size(0);
    return;
  }
  const std::vector<float> outputs = answer.outputs.values();
  const std::vector<float> labels = answer.labels.values();
  if (labels.empty()) return;
  const size_t classes = outputs.size() / labels.size();
  for (size_t i = 0; i < labels.size(); ++i) {
    if (labels[i] < 0 || (labels[i] >= static_cast<float>(classes) && classes > 1 && std::isfinite(loss)))
      continue;  // ignored
    totals.top1 += is_right(std::span(outputs).subspan(i * classes, classes), labels[i]) ? 100 : 0;
    totals.loss += loss;
    ++totals.images;
  }
}

void add_other_ranks(const Group& group, Evaluation& totals) {
  const std::array own = {totals.top1, totals.loss, static_cast<double>(totals.images),
                          static_cast<double>(totals.widened_batches)};
  totals = {.first_bad_batch = totals.first_bad_batch};
  for (const std::string& bytes : group.gather({reinterpret_cast<const char*>(own.data()), sizeof own})) {
    std::array<double, 4> theirs{};
    std::memcpy(theirs.data(), bytes.data(), sizeof theirs);
    totals.top1 += theirs[0];
    totals.loss += theirs[1];
    totals.images += static_cast<int64_t>(theirs[2]);
    totals.widened_batches += static_cast<int64_t>(theirs[3]);
  }
}

}  // namespace

EvaluationMode::EvaluationMode(Module& model) {
  model.visit([&](Module& module) { modes_.emplace_back(&module, module.is_training()); });
  model.eval();
}

EvaluationMode::~EvaluationMode() {
  for (const auto& [module, training] : modes_) module->train(training);
}

Evaluation evaluate(Module& model, BatchSource& loader, const LossFunction& loss, const Group& group) {
  // The host reads answers late, so that the device runs ahead. It holds no more of them than this.
  constexpr size_t kMaxAnswers = 32;
  constexpr int64_t kMaxBytes = 4 << 20;
  const EvaluationMode mode(model);
  const NoGrad no_grad;
  const LossScope sites(model);
  Evaluation totals;
  std::vector<Answer> answers;
  std::vector<int64_t> overflowed;
  loader.seek(0);
  for (int64_t index = 0, bytes = 0; index < loader.batches_per_epoch(); ++index) {
    const Answer& latest = answers.emplace_back(answer_for(model, index, loader.next(), loss, false));
    bytes += latest.outputs.bytes() + latest.labels.bytes();
    if (answers.size() < kMaxAnswers && bytes < kMaxBytes && index + 1 < loader.batches_per_epoch()) continue;
    for (const Answer& answer : std::exchange(answers, {}))
      answer.has_overflowed() ? overflowed.push_back(answer.batch) : add_totals(answer, totals);
    bytes = 0;
  }
  for (const int64_t index : overflowed) {
    loader.seek(index);
    const Answer answer = answer_for(model, index, loader.next(), loss, true);
    add_totals(answer, totals);
    if (!answer.has_overflowed()) ++totals.widened_batches;
  }
  add_other_ranks(group, totals);
  totals.top1 /= static_cast<double>(totals.images);
  totals.loss /= static_cast<double>(totals.images);
  return totals;
}

Inference infer(Module& model, const Tensor& inputs, Wording wording) {
  const EvaluationMode mode(model);
  const NoGrad no_grad;
  for (const bool in_fp32 : {false, true}) {
    const Answer answer = answer_for(model, 0, {inputs}, {}, in_fp32);
    if (!answer.has_overflowed() && take_census(answer.outputs).nans == 0) return {answer.outputs, in_fp32};
  }
  const std::optional<Blame> blame = model.store() ? find_blame(model, [&] { return model(inputs); }) : std::nullopt;
  fail<Diverged>("the model's output is not finite. {}", blame ? blame->message(wording) : "");
}

}  // namespace mezzo
