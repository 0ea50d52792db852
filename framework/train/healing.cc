#include "mezzo/framework/train/healing.h"

#include <algorithm>
#include <array>
#include <map>
#include <span>

#include "mezzo/framework/graph/captured_step.h"
#include "mezzo/framework/optim/transaction.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/work.h"
#include "mezzo/framework/train/recovery.h"

namespace mezzo {

std::string Healing::message() const {
  constexpr size_t kMaxNamed = 4;
  std::vector<std::string> names;
  for (const Promotion& site : std::span(promoted).first(std::min(promoted.size(), kMaxNamed)))
    names.push_back(fmt::format("{}{} in {}", layer_and_op(site.layer, site.op),
                                site.model.empty() ? "" : " of " + site.model, name_of(site.precision)));
  if (promoted.size() > kMaxNamed) names.push_back(fmt::format("{} more", promoted.size() - kMaxNamed));
  const bool leaves_fp8 = !promoted.empty() && promoted.front().precision == Precision::kFp16;
  const std::string_view trouble =
      underflow    ? leaves_fp8 ? "had values below the range of FP8" : "had values below the range of FP16"
      : leaves_fp8 ? "left an FP8 scale's range once more"
                   : "overflowed FP16";
  return fmt::format("step {} {}; from now on it runs {}{}", promoted.empty() ? 0 : promoted.front().step, trouble,
                     fmt::join(names, ", "), underflow ? "" : ", and the batch is taken again");
}

class HealingStep::Loop {
 public:
  // Only a step of one part may accumulate.
  Loop(std::vector<StepPart> parts, BatchSource& batches, HealingOptions options)
      : parts_(checked(std::move(parts), options)),
        batches_(batches),
        options_(std::move(options)),
        step_(leader(0).model().device(), [this] { run_all(); }),
        reports_(options_.lead) {
    const StepBatches of_steps{batches, [each = options_.accumulate](int64_t step) { return step * each; },
                               options_.accumulate};
    for (size_t part = 0; part < parts_.size(); ++part) {
      recoveries_.emplace_back(parts_[part].optimizers, of_steps, parts_[part].loss, leader(part).group());
      for (const Optimizer& optimizer : parts_[part].optimizers) {
        Count& count = counts_[&optimizer.transaction()];
        count = {optimizer.status().steps, count.parts + 1};
      }
    }
    first_ = wanted_ = counts_.at(&leader(0)).at_start / counts_.at(&leader(0)).parts;
    const StepStatus status = leader(0).read().status;
    has_looked_ = status.first_loss != 0;
    skips_reported_ = status.skipped_steps;
    next_look_ = round_up(first_ + 1, Recovery::kStepsBetweenLooks);
    if_cuda(leader(0).model().device(), [&](auto cuda) {
      for (Report& report : reports_) report.memory = pinned_memory(cuda, sizeof(StepStatus));
    });
    seek(wanted_);
    pause_after(Overflow::kForward);
  }

  void take_step() {
    if (!has_looked_ || wanted_ == next_look_) look();
    step_(batches_.form_of_next(options_.accumulate));
    ++wanted_;
    const StepStatus status = earlier_status();
    status.paused || status.halted ? void(finish()) : report_skips(status);
  }

  StepStatus finish() {
    for (Report& report : reports_) report.await = nullptr;
    while (true) {
      const auto [step, part] = position();
      const size_t last = (part + parts_.size() - 1) % parts_.size();
      if (const StepStatus status = leader(last).read().status; status.paused || status.halted) {
        look_at_skip(part == 0 ? step - 1 : step, last);
      } else if (part > 0) {
        seek(step);
        run(part, batches_.next());
      } else if (step < wanted_) {
        step_(batches_.form_of_next(options_.accumulate));
      } else {
        report_skips(status);
        return leader(0).read().status;
      }
    }
  }

  void pause_after(Overflow overflow) {
    for (StepPart& part : parts_) {
      for (Optimizer& optimizer : part.optimizers) optimizer.pause_after(overflow);
    }
  }

 private:
  // A copy of the status, on its way to the host.
  struct Report {
    std::shared_ptr<void> memory;
    std::function<void()> await;
  };

  struct Count {
    int64_t at_start = 0;
    int64_t parts = 0;
  };

  static std::vector<StepPart> checked(std::vector<StepPart> parts, const HealingOptions& options) {
    require(options.accumulate >= 1 && options.lead >= 1, "accumulate and lead must be 1 or more");
    require(!parts.empty() &&
                std::ranges::all_of(parts, [](const StepPart& part) { return !part.optimizers.empty() && part.loss; }),
            "HealingStep: it needs a part, and each part an optimizer and a loss");
    return parts;
  }

  Transaction& leader(size_t part) const { return parts_[part].optimizers.front().transaction(); }

  void seek(int64_t step) { batches_.seek(step * options_.accumulate); }

  void run_all() {
    for (int64_t i = 1; i < options_.accumulate; ++i) {
      const LossScope sites(&leader(0).model());
      parts_[0].optimizers[0].accumulate(parts_[0].loss(batches_.next()));
    }
    const Batch batch = batches_.next();
    for (size_t part = 0; part < parts_.size(); ++part) run(part, batch);
  }

  // Once one part has paused, all that follow do.
  void run(size_t part, const Batch& batch) {
    const LossScope sites(&leader(part).model());
    if (parts_.size() > 1) leader(part).wait_for(leader((part + parts_.size() - 1) % parts_.size()));
    backward(parts_[part].optimizers, parts_[part].loss(batch));
    for (Optimizer& optimizer : parts_[part].optimizers) optimizer.step();
  }

  // The step and the part that are to be decided next.
  std::pair<int64_t, size_t> position() const {
    int64_t decisions = 0;
    std::map<const Transaction*, int64_t> done;
    for (const auto& [transaction, count] : counts_)
      done[transaction] = transaction->read().status.steps - count.at_start;
    std::map<const Transaction*, int64_t> earlier;
    for (size_t part = 0; part < parts_.size(); ++part) {
      const Transaction* own = &leader(part);
      decisions += ceil_div(done[own] - earlier[own], counts_.at(own).parts);
      for (const Optimizer& optimizer : parts_[part].optimizers) ++earlier[&optimizer.transaction()];
    }
    return {first_ + decisions / std::ssize(parts_), decisions % std::ssize(parts_)};
  }

  // On a GPU it is some calls old. That copy has long arrived unless the host is that far ahead, so the device never
  // idles. Ranks all see the same one, and so turn to healing together.
  StepStatus earlier_status() {
    StepStatus status;
    const Transaction& last = leader(parts_.size() - 1);
    const bool on_gpu = if_cuda(last.state().device(), [&](auto cuda) {
      Report& report = reports_[wanted_ % reports_.size()];
      if (report.await) {
        report.await();
        status = *static_cast<const StepStatus*>(report.memory.get());
      }
      queue_copy(cuda, report.memory.get(), &last.state().data<StepState>()->status, sizeof status);
      report.await = mark_queue(cuda);
    });
    return on_gpu ? status : last.read().status;
  }

  void look() {
    const bool has_updated = finish().updates() > 0;
    bool could_tell = true;
    for (size_t part = 0; part < parts_.size(); ++part) {
      if (has_looked_ && !is_due_for_look(wanted_, leader(part).read().status)) continue;
      const std::optional<std::vector<Promotion>> promoted = recoveries_[part].cure_underflow(wanted_);
      could_tell = could_tell && promoted;
      if (promoted) report({*promoted, true});
    }
    has_looked_ = has_looked_ || could_tell || has_updated;
    next_look_ = round_up(wanted_ + 1, Recovery::kStepsBetweenLooks);
    seek(wanted_);
  }

  void look_at_skip(int64_t step, size_t part) {
    const Healing healing{recoveries_[part].cure_overflow(step)};
    const StepStatus status = leader(part).read().status;
    if (status.halted) {
      wanted_ = step + 1;
      const std::optional<Blame> blame = recoveries_[part].blame(step);
      fail<Diverged>("training diverged at step {}, after {} skipped in a row. {}", step + 1, status.skips_in_a_row,
                     blame ? blame->message(options_.wording) : "");
    }
    if (options_.on_skips && healing.promoted.empty()) report_skips(status, recoveries_[part].blame(step));
    pause_after(Overflow::kForward);
    seek(position().first);
    report(healing);
  }

  void report(const Healing& healing) const {
    if (options_.on_healing && !healing.promoted.empty()) options_.on_healing(healing);
  }

  void report_skips(const StepStatus& status, const std::optional<Blame>& blame = {}) {
    if (!options_.on_skips || status.skipped_steps <= skips_reported_) return;
    const int64_t count = status.skipped_steps - std::exchange(skips_reported_, status.skipped_steps);
    options_.on_skips({count, status.last_skipped_step, status.loss_scale, blame});
  }

  std::vector<StepPart> parts_;
  BatchSource& batches_;
  HealingOptions options_;
  std::vector<Recovery> recoveries_;
  std::map<const Transaction*, Count> counts_;
  CapturedStep step_;
  int64_t first_ = 0;
  int64_t wanted_ = 0;
  bool has_looked_ = false;
  int64_t next_look_ = 0;
  int64_t skips_reported_ = 0;
  std::vector<Report> reports_;
};

HealingStep::HealingStep(Module& model, Optimizer& optimizer, BatchSource& batches, LossOfBatch loss,
                         std::function<void(const Healing&)> on_healing)
    : HealingStep((whole_state_of(model, "HealingStep"), std::vector<StepPart>{{{optimizer}, std::move(loss)}}),
                  batches, std::move(on_healing)) {}

HealingStep::HealingStep(std::vector<StepPart> parts, BatchSource& batches,
                         std::function<void(const Healing&)> on_healing)
    : loop_(std::make_unique<Loop>(std::move(parts), batches, HealingOptions{.on_healing = std::move(on_healing)})) {}

HealingStep::HealingStep(Optimizer& optimizer, BatchSource& batches, LossOfBatch loss, HealingOptions options)
    : loop_(
          std::make_unique<Loop>(std::vector<StepPart>{{{optimizer}, std::move(loss)}}, batches, std::move(options))) {}

HealingStep::~HealingStep() {
  const auto quietly = [](const std::function<void()>& work) {
    try {
      work();
    } catch (const std::exception&) {
      return;  // the optimizer's status still tells
    }
  };
  if (std::uncaught_exceptions() == 0) quietly([&] { loop_->finish(); });
  quietly([&] { loop_->pause_after(Overflow::kNone); });
}

void HealingStep::operator()() { loop_->take_step(); }

StepStatus HealingStep::finish() { return loop_->finish(); }

}  // namespace mezzo
