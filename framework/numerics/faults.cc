#include "mezzo/framework/numerics/faults.h"
#include <algorithm>
#include <charconv>
#include <map>
#include <ranges>

#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/kernels.h"

namespace mezzo {

class FaultInjector::Site {
 public:
  explicit Site(Fault planted) : fault(std::move(planted)) {
    if (fault.last_step == 0) fault.last_step = fault.first_step;
    require(fault.first_step >= 1 && fault.last_step >= fault.first_step,
            "a fault's steps count up from 1; {} to {} do not", fault.first_step, fault.last_step);
  }

  void set_step(int64_t step) {
    const bool active = step >= fault.first_step && step <= fault.last_step;
    if (std::exchange(active_, active) == active) return;
    for (const auto& [key, addend] : addends_) addend.copy_from(addend_for(addend));
  }

  Tensor spoil(const Tensor& x) {
    Tensor& addend = addends_[{x.shape(), x.dtype(), x.device().index()}];
    // A change in place here would finish pending work, and the first step would fuse and round unlike the rest.
    if (!addend.defined()) addend = addend_for(x);
    Tensor out = empty_like(x);
    if (x.numel() == 0) return out;
    dispatch(x.device(), [&](auto backend) {
      add_tensors(backend, x, addend, out);
      check_finite(backend, addend);
    });
    return out;
  }

  Fault fault;

 private:
  Tensor addend_for(const Tensor& x) const {
    if (!active_ || fault.element < 0 || x.numel() == 0)
      return Tensor::full(x.shape(), active_ ? fault.value : 0, x.dtype(), x.device());
    std::vector<float> values(x.numel());
    values[fault.element % x.numel()] = fault.value;
    return Tensor::from_values(values, x.shape(), x.dtype(), x.device());
  }

  bool active_ = false;
  // Zeros while the fault is off.
  std::map<std::tuple<Shape, DType, int>, Tensor> addends_;
};

FaultInjector::FaultInjector(Module& model, const std::vector<Fault>& faults) {
  for (const Fault& fault : faults) {
    Module& layer = model.layer(fault.layer);
    const auto site = sites_.emplace_back(std::make_shared<Site>(fault));
    hooks_.push_back(layer.on_output([site, &layer](const Tensor& output) {
      if (!layer.is_training()) return output;
      const bool forward = site->fault.pass == Pass::kForward;
      return record(kInjectOp, OverflowCheck::kCarries, forward ? site->spoil(output) : output, {output},
                    [site, forward](Gradients& gradients) {
                      if (forward) return gradients.pass_on(0);
                      const LinearMap spoil = [site](const Tensor& each) { return site->spoil(each); };
                      gradients.set_linear(0, spoil, spoil);
                    });
    }));
  }
  set_step(1);
}

void FaultInjector::set_step(int64_t step) {
  for (const auto& site : sites_) site->set_step(step);
}

int64_t FaultInjector::steps_alike(int64_t step) const {
  int64_t count = std::numeric_limits<int64_t>::max();
  for (const auto& site : sites_) {
    const Fault& fault = site->fault;
    if (step <= fault.last_step)
      count = std::min(count, step < fault.first_step ? fault.first_step - step : fault.last_step - step + 1);
  }
  return count;
}

Fault Fault::parse(std::string_view text) {
  const auto check = [&](bool good) {
    require(good, "'{}' is not a fault; write inf|-inf|nan:LAYER:STEP[-STEP][:backward][@RANK]", text);
  };
  const auto number = [&]<class Number>(std::string_view digits, Number& into) {
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), into);
    check(error == std::errc() && end == digits.end());
  };
  std::vector<std::string_view> parts;
  for (const auto part : std::views::split(text.substr(0, text.find('@')), ':'))
    parts.emplace_back(part.begin(), part.end());
  check(parts.size() == 3 || (parts.size() == 4 && (parts[3] == "forward" || parts[3] == "backward")));

  Fault fault{.layer = std::string(parts[1]),
              .pass = parts.size() == 4 && parts[3] == "backward" ? Pass::kBackward : Pass::kForward};
  number(parts[0], fault.value);
  const size_t dash = parts[2].find('-');
  number(parts[2].substr(0, dash), fault.first_step);
  number(dash == std::string_view::npos ? parts[2] : parts[2].substr(dash + 1), fault.last_step);
  if (const size_t at = text.find('@'); at != std::string_view::npos) {
    number(text.substr(at + 1), fault.rank);
    check(fault.rank >= 0);
  }
  check(!std::isfinite(fault.value) && fault.first_step >= 1 && fault.last_step >= fault.first_step);
  return fault;
}

}  // namespace mezzo
