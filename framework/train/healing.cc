#include "mezzo/framework/train/healing.h"

#include <array>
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
    names.push_back(fmt::format("{} in {}", layer_and_op(site.layer, site.op), name_of(site.precision)));
  if (promoted.size() > kMaxNamed) names.push_back(fmt::format("{} more", promoted.size() - kMaxNamed));
  const bool leaves_fp8 = !promoted.empty() && promoted.front().precision == Precision::kFp16;
  const std::string_view trouble = underflow    ? "had gradients below the range of FP16"
                                   : leaves_fp8 ? "left an FP8 scale's range once more"
                                                : "overflowed FP16";
  return fmt::format("step {} {}; from now on it runs {}{}", promoted.empty() ? 0 : promoted.front().step, trouble,
                     fmt::join(names, ", "), underflow ? "" : ", and the batch is taken again");
}

class HealingStep::Loop {
 public:
  Loop(Module& model, Optimizer& optimizer, BatchSource& batches, LossOfBatch loss,
       std::function<void(const Healing&)> on_healing)
      : optimizer_(optimizer),
        batches_(batches),
        on_healing_(std::move(on_healing)),
        recovery_(model, optimizer, {batches, [](int64_t step) { return step; }}, loss,
                  optimizer.transaction().group()),
        step_(model.device(),
              [&model, &optimizer, &batches, loss = std::move(loss)] {
                const LossScope sites(model);
                optimizer.backward(loss(batches.next()));
                optimizer.step();
              }),
        wanted_(optimizer.status().steps) {
    whole_state_of(model, "HealingStep");
    if_cuda(model.device(), [&](auto cuda) {
      for (Report& report : reports_) report.memory = pinned_memory(cuda, sizeof(StepStatus));
    });
    batches.seek(wanted_);
    optimizer.pause_after(Overflow::kForward);
  }

  void take_step() {
    step_();
    ++wanted_;
    if (needs_the_host(earlier_status())) finish();
  }

  StepStatus finish() {
    for (Report& report : reports_) report.await = nullptr;
    for (StepStatus status = optimizer_.status();; status = optimizer_.status()) {
      if (status.paused || status.halted) {
        look_at_skip();
      } else if (is_time_to_look(status)) {
        next_look_ = status.steps + Recovery::kStepsBetweenLooks;
        report({recovery_.cure_underflow(), true});
        batches_.seek(status.steps);
      } else if (status.steps < wanted_) {
        step_();
      } else {
        return status;
      }
    }
  }

  void release() { optimizer_.pause_after(Overflow::kNone); }

 private:
  // A copy of the status, on its way to the host.
  struct Report {
    std::shared_ptr<void> memory;
    std::function<void()> await;
  };

  // On a GPU it is some calls old. That copy has long arrived unless the host is that far ahead, so the device never
  // idles. Ranks all see the same one, and so turn to healing together.
  StepStatus earlier_status() {
    StepStatus status;
    const Tensor& state = optimizer_.transaction().state();
    const bool on_gpu = if_cuda(state.device(), [&](auto cuda) {
      Report& report = reports_[wanted_ % reports_.size()];
      if (report.await) {
        report.await();
        status = *static_cast<const StepStatus*>(report.memory.get());
      }
      queue_copy(cuda, report.memory.get(), &state.data<StepState>()->status, sizeof status);
      report.await = mark_queue(cuda);
    });
    return on_gpu ? status : optimizer_.status();
  }

  bool is_time_to_look(const StepStatus& status) const {
    return status.faint_parameters > 0 && status.skips_in_a_row == 0 && status.steps >= next_look_;
  }
  bool needs_the_host(const StepStatus& status) const {
    return status.paused || status.halted || is_time_to_look(status);
  }

  void look_at_skip() {
    const Healing healing{recovery_.cure_overflow()};
    const StepStatus status = optimizer_.status();
    if (status.halted) {
      wanted_ = status.steps;
      const std::optional<Blame> blame = recovery_.blame();
      fail<Diverged>("training diverged at step {}, after {} skipped in a row. {}", status.steps, status.skips_in_a_row,
                     blame ? blame->message() : "");
    }
    optimizer_.resume();
    batches_.seek(status.steps);
    report(healing);
  }

  void report(const Healing& healing) const {
    if (on_healing_ && !healing.promoted.empty()) on_healing_(healing);
  }

  Optimizer& optimizer_;
  BatchSource& batches_;
  std::function<void(const Healing&)> on_healing_;
  Recovery recovery_;
  CapturedStep step_;
  int64_t wanted_;
  int64_t next_look_ = 0;
  std::array<Report, 64> reports_;
};

HealingStep::HealingStep(Module& model, Optimizer& optimizer, BatchSource& batches, LossOfBatch loss,
                         std::function<void(const Healing&)> on_healing)
    : loop_(std::make_unique<Loop>(model, optimizer, batches, std::move(loss), std::move(on_healing))) {}

HealingStep::~HealingStep() {
  const auto quietly = [](const std::function<void()>& work) {
    try {
      work();
    } catch (const std::exception&) {
      return;  // the optimizer's status still tells
    }
  };
  if (std::uncaught_exceptions() == 0) quietly([&] { loop_->finish(); });
  quietly([&] { loop_->release(); });
}

void HealingStep::operator()() { loop_->take_step(); }

StepStatus HealingStep::finish() { return loop_->finish(); }

}  // namespace mezzo
