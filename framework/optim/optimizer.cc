#include "mezzo/framework/optim/optimizer.h"

#include "mezzo/framework/optim/transaction.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

template <class Options>
std::vector<ParameterGroup> one_group(UpdateRule rule, const Options& options) {
  return {{{}, std::move(rule), options.lr, options.weight_decay, options.schedule}};
}

}  // namespace

Optimizer::Optimizer(Module& model, const std::vector<ParameterGroup>& groups, const OptimizerOptions& options)
    : transaction_(std::make_shared<Transaction>(model, groups, options)) {
  distribute(options.sharded_over);
}

Sgd::Sgd(Module& model, const SgdOptions& options)
    : Optimizer(model, one_group(sgd_rule(options.momentum, options.nesterov), options),
                {options.clip_norm, options.loss_scale}) {}

AdamW::AdamW(Module& model, const AdamWOptions& options)
    : Optimizer(model, one_group(adamw_rule(options.beta1, options.beta2, options.epsilon), options),
                {options.clip_norm, options.loss_scale}) {}

void Optimizer::backward(const Tensor& loss) { backward(loss, {}); }
void Optimizer::backward(const Tensor& loss, const Tensor& weight) {
  Transaction::backward({transaction_}, loss, weight, true);
}
void Optimizer::accumulate(const Tensor& loss) { accumulate(loss, {}); }
void Optimizer::accumulate(const Tensor& loss, const Tensor& weight) {
  Transaction::backward({transaction_}, loss, weight, false);
}
void backward(const std::vector<Optimizer>& optimizers, const Tensor& loss) {
  require(!optimizers.empty(), "backward: the list of optimizers is empty");
  Transaction::Partners partners;
  for (const Optimizer& optimizer : optimizers) partners.push_back(optimizer.transaction().shared_from_this());
  Transaction::backward(partners, loss, {}, true);
}

void Optimizer::step() { transaction_->step(); }
void Optimizer::distribute(const Group& group) { transaction_->distribute(group); }
void Optimizer::consolidate() { transaction_->updates().consolidate(); }

StepStatus Optimizer::status() const { return transaction_->read().status; }
LossScaler Optimizer::scaler() const { return transaction_->read().scaler; }
void Optimizer::restore(const StepStatus& status, const LossScaler& scaler) { transaction_->restore(status, scaler); }

void Optimizer::pause_after(Overflow overflow) {
  StepState state = transaction_->read();
  state.pause_after = overflow;
  state.status.paused = false;
  transaction_->write(state);
}

void Optimizer::resume() { pause_after(transaction_->read().pause_after); }

const std::vector<Tensor>& Optimizer::moments() const { return transaction_->updates().moments; }

AveragedWeights::AveragedWeights(const Optimizer& optimizer) : optimizer_(optimizer) {
  Transaction& transaction = optimizer_.transaction();
  require(transaction.updates().average.defined(), "the optimizer has no group with moving_average_rule()");
  require(!transaction.holds_average(), "the model holds its averaged weights already");
  transaction.swap_average();
}

AveragedWeights::~AveragedWeights() noexcept(false) {
  try {
    optimizer_.transaction().swap_average();
  } catch (const MachineError&) {
    if (std::uncaught_exceptions() == 0) throw;
  }
}

}  // namespace mezzo
