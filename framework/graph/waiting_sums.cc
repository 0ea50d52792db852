#include "mezzo/framework/graph/waiting_sums.h"

#include <algorithm>

#include "mezzo/framework/graph/evaluate.h"
#include "mezzo/framework/kernels/sum_rows.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

struct WaitingSum : Sum {
  // Fewer stored elements take a single launch of the precompiled kernel.
  bool needs_pass() const {
    constexpr int64_t kMany = 1 << 20;
    return x.defined() && execution().fuse && (light_node_of(x) || x.numel() >= kMany);
  }
  const Tensor& rows() const { return x.defined() ? x : partial.parts; }

  // Only a result of this backward pass is sure to stay as it is.
  bool is_fresh_gradient = thread_context().work.backward && node_of(x);
  WorkLabel label = thread_context().work;
  Tensor totals;
};
using WaitingSums = std::vector<std::shared_ptr<WaitingSum>>;

struct SumQueue : std::vector<std::weak_ptr<WaitingSum>> {};

// Oldest first.
WaitingSums waiting_sums() {
  WaitingSums all;
  std::erase_if(thread_context().kept<SumQueue>(), [&](const std::weak_ptr<WaitingSum>& entry) {
    const std::shared_ptr<WaitingSum> sum = entry.lock();
    if (sum && !sum->totals.defined()) all.push_back(sum);
    return !sum || sum->totals.defined();
  });
  return all;
}

// What a kernel would compute or load for x, and x itself.
void collect_behind(const Tensor& x, std::vector<Tensor>& found) {
  const auto is_same = [&](const Tensor& other) { return other.impl().storage == x.impl().storage; };
  if (!x.defined() || std::ranges::any_of(found, is_same)) return;
  found.push_back(x);
  if (const auto node = light_node_of(x)) {
    for (const Tensor& operand : node->operands) collect_behind(operand, found);
  }
}

bool waits_for_kernel(const Tensor& x) { return node_of(x) && !light_node_of(x); }

// One kernel, for a tensor and the sums that share a large load with it.
class SharedPass {
 public:
  // What it needs of other kernels runs first, as that may be one of those sums.
  explicit SharedPass(const Tensor& first) : count_(first.numel()) {
    std::vector<Tensor> behind;
    collect_behind(first, behind);
    for (const Tensor& each : behind) {
      if (waits_for_kernel(each)) materialize(each);
    }
    collect_behind(first, members_);
  }

  bool take(const std::shared_ptr<WaitingSum>& sum) {
    if (!sum->x.defined() || sum->x.numel() != count_ || !has_same_columns(*sum)) return false;
    std::vector<Tensor> own;
    collect_behind(sum->x, own);
    std::vector<Tensor> all = members_;
    collect_behind(sum->x, all);
    const auto large = [&](const std::vector<Tensor>& tensors) {
      return std::ranges::count(tensors, count_, &Tensor::numel);
    };
    const auto loads = std::ranges::count_if(all, [](const Tensor& x) { return !light_node_of(x); });
    const bool fits = sums_.size() < kMostTerms && loads <= kMostLoads && std::ssize(all) - loads <= kMostNodes;
    const bool is_first = all.size() == members_.size() && sums_.empty();
    if (std::ranges::any_of(own, waits_for_kernel) || large(all) == large(members_) + large(own) || !(fits || is_first))
      return false;
    members_ = std::move(all);
    sums_.push_back(sum);
    request_.groups = std::max(request_.groups, sum->groups);
    request_.width = sum->width();
    return true;
  }

  // False if it has no sum.
  bool run(std::vector<Tensor> stored) {
    for (const std::shared_ptr<WaitingSum>& sum : waiting_sums()) {
      if (std::ranges::count(sums_, sum) == 0) take(sum);
    }
    if (sums_.empty()) return false;
    request_.stored = std::move(stored);
    std::vector<Tensor>& terms = request_.terms;
    for (const std::shared_ptr<WaitingSum>& sum : sums_) {
      const Tensor x = std::exchange(sum->x, {});
      const auto is_same = [&](const Tensor& term) {
        return term.impl().storage == x.impl().storage && term.impl().byte_offset == x.impl().byte_offset;
      };
      sum->partial.term = std::ranges::find_if(terms, is_same) - terms.begin();
      if (sum->partial.term == std::ssize(terms)) terms.push_back(x);
    }
    const Tensor parts = evaluate(request_);
    for (const std::shared_ptr<WaitingSum>& sum : sums_) {
      sum->partial.parts = parts;
      if (sum->is_fresh_gradient && request_.width > 1) with_sums(terms[sum->partial.term], sum->partial);
    }
    return true;
  }

 private:
  static constexpr size_t kMostTerms = 4;

  // The partial sums of groups with many rows serve a sum over all of them too.
  bool has_same_columns(const Sum& sum) const {
    constexpr int64_t kManyRows = 64;
    const auto [fewer, more] = std::minmax(sum.groups, request_.groups);
    return sums_.empty() || (sum.width() == request_.width &&
                             (fewer == more || (fewer == 1 && count_ / more / sum.width() >= kManyRows)));
  }

  int64_t count_;
  std::vector<Tensor> members_;
  WaitingSums sums_;
  Request request_;
};

void run_pass_of(const std::shared_ptr<WaitingSum>& sum) {
  if (!sum->needs_pass()) return;
  const Scoped label(thread_context().work, sum->label);
  SharedPass pass(Tensor(sum->x));
  if (sum->needs_pass() && pass.take(sum)) pass.run({});
}

// With those of all others that need no more than that.
void add_up(const std::shared_ptr<WaitingSum>& first) {
  run_pass_of(first);
  if (first->x.defined()) materialize(Tensor(first->x));
  if (first->totals.defined()) return;
  const Device device = first->rows().device();
  WaitingSums due = waiting_sums();
  std::erase_if(due, [&](const std::shared_ptr<WaitingSum>& sum) {
    return sum == first || !sum->rows().defined() || sum->needs_pass() || node_of(sum->rows()) ||
           sum->rows().device() != device;
  });
  due.push_back(first);
  std::vector<RowSum> jobs;
  for (const std::shared_ptr<WaitingSum>& sum : due) {
    const int64_t terms = sum->x.defined() ? 1 : sum->partial.parts.size(-2);
    if (!sum->x.defined() && sum->factor == 1 && sum->rows().numel() == numel_of(sum->shape)) {
      sum->totals = sum->rows().alias(sum->shape);
    } else {
      sum->totals = Tensor::empty(sum->shape, DType::kFloat32, device);
      jobs.push_back({sum->rows(), sum->totals, sum->factor, sum->groups, terms, sum->partial.term});
    }
    sum->x = sum->partial.parts = {};
  }
  if (!jobs.empty()) dispatch(device, [&](auto backend) { sum_rows(backend, jobs); });
}

struct SumTask {
  Tensor compute() const { return add_up(sum), sum->totals; }

  std::shared_ptr<WaitingSum> sum;
};

// So that they take little memory, and are mostly still in L2.
void add_up_if_many() {
  constexpr int64_t kMostBytes = 16 << 20;
  WaitingSums due = waiting_sums();
  std::erase_if(due, [](const std::shared_ptr<WaitingSum>& sum) { return !sum->partial.parts.defined(); });
  int64_t bytes = 0;
  for (const std::shared_ptr<WaitingSum>& sum : due) bytes += sum->rows().bytes() / sum->rows().size(-2);
  if (bytes > kMostBytes) add_up(due.front());
}

}  // namespace

int64_t Sum::width() const { return numel_of(shape) / groups; }

Tensor add_sum(Sum given) {
  // Ranks cannot average a bucket before its last gradient is there.
  constexpr int kPatience = 24;
  const auto sum = std::make_shared<WaitingSum>(std::move(given));
  const Context& context = thread_context();
  if (!context.work.backward || !context.execution.fuse || context.in_kernel || is_shared(sum->x))
    return SumTask{sum}.compute();
  add_up_if_many();
  if (sum->x.defined()) require_unchanged(sum->x = sum->x.detach());
  thread_context().kept<SumQueue>().push_back(sum);
  return add_node(make_node(SumTask{sum}, sum->shape, DType::kFloat32, sum->rows().device(),
                            {.laziness = Laziness::kAnyShape,
                             .gains_by_waiting = [sum] { return !sum->totals.defined(); },
                             .patience = kPatience}));
}

bool store_with_waiting_sums(const Tensor& x) {
  const WaitingSums all = waiting_sums();
  const auto may_share = [&](const std::shared_ptr<WaitingSum>& sum) {
    return sum->x.defined() && sum->x.numel() == x.numel();
  };
  const auto node = light_node_of(x);
  return std::ranges::any_of(all, may_share) && !(node && is_large_transposition(*node)) && SharedPass(x).run({x});
}

void run_waiting_passes() { std::ranges::for_each(waiting_sums(), run_pass_of); }

}  // namespace mezzo
