#include "mezzo/framework/optim/unadded_gradients.h"

#include <ranges>

namespace mezzo {

namespace {

struct AddToTotals {
  Tensor compute() const { return gradients->add(); }

  std::shared_ptr<const UnaddedGradients> gradients;
};

}  // namespace

UnaddedGradients::UnaddedGradients(const ModelState& model)
    : totals_(lazy_zeros(model.gradients.shape(), model.device())),
      reached_(model.reached),
      terms_(model.parameters.size()) {
  totals_.impl().storage->keeper = model.gradients.impl().storage->keeper;
  if (node_of(model.gradients)) materialize(model.gradients);
}

std::weak_ptr<const UnaddedGradients> UnaddedGradients::backward(const ModelState& model, BackwardTarget target,
                                                                 const Tensor& loss, const Tensor& seed) {
  const Scoped label(thread_context().work, {"", "accumulate", true, true});
  const auto unadded = std::make_shared<UnaddedGradients>(model);
  target.sink = unadded.get();
  backward_into(target, loss, seed);
  add_to_totals(std::exchange(unadded->others_, {}));
  const Tensor& totals = unadded->totals_;
  if (has_memory(model.gradients)) materialize_as(totals, model.gradients);
  for (Accumulation& term : unadded->terms_ | std::views::join)
    term.total = totals.alias(term.total.shape(), term.total.impl().byte_offset / size_of(DType::kFloat32));
  const std::shared_ptr<Storage>& storage = model.gradients.impl().storage;
  storage->pending = make_node(AddToTotals{unadded}, model.gradients.shape(), DType::kFloat32, model.device());
  note_pending_work(storage);
  return unadded;
}

void UnaddedGradients::deliver(const Node& leaf, const Tensor& gradient) {
  if (!gradient.defined()) return;
  Accumulation term = leaf.accumulation_of(gradient);
  if (!leaf.reached.defined() || &leaf.reached.impl() != &reached_.impl()) return others_.push_back(std::move(term));
  std::vector<Accumulation>& terms = terms_[leaf.slot];
  terms.push_back(std::move(term));
  // Such memory can change with no word to pending work.
  const bool can_wait = !is_shared(gradient) && gradient.impl().storage->keeper.expired();
  while (terms.size() > (can_wait ? kMostGradientTerms : 0)) {
    others_.push_back(std::move(terms.front()));
    terms.erase(terms.begin());
  }
}

Tensor UnaddedGradients::add() const {
  std::vector<Accumulation> all;
  for (size_t i = 0; i < kMostGradientTerms; ++i) {
    for (const std::vector<Accumulation>& terms : terms_) {
      if (i < terms.size()) all.push_back(terms[i]);
    }
  }
  add_to_totals(std::move(all));
  return totals_;
}

}  // namespace mezzo
