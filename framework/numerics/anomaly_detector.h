#pragma once

#include <map>

#include "mezzo/framework/autograd/observer.h"
#include "mezzo/framework/numerics/blame.h"
#include "mezzo/framework/numerics/histogram.h"
#include "mezzo/framework/numerics/trial.h"

namespace mezzo {

// An op can be found again in a run of another precision by this.
struct Place {
  std::string layer;
  std::string op;
  Pass pass;
  int earlier;  // how many of the same came before

  auto operator<=>(const Place&) const = default;
};

// Runs a batch op by op, and finds the first op that makes something not finite, by the rules that skip a step.
class AnomalyDetector : private Observer {
 public:
  AnomalyDetector(StepModels& models, const BatchLoss& batch_loss, float loss_scale, bool in_fp32);

  struct Reading {
    float largest;
    bool overflows;
  };

  std::optional<Blame> blame;
  Place place{};
  Site* site = nullptr;  // which chose FP16 for the value, if one did
  std::map<Place, Reading> seen;
  double loss = 0;

 private:
  void on_forward(std::string_view op, const std::vector<Tensor>& inputs, const Tensor& output) override;
  void on_gradient(const Node& node, const Tensor& gradient, bool computed) override;

  Place note(const std::string& layer, std::string_view op, Pass pass, Reading amax);
  void accuse(Blame found, const Place& where, Site* chooser, DType chosen, const ModelState* model);
  void suspect_input(const Place& where, const Tensor& tensor, float magnitude);
  std::optional<Blame> blame_parameter(const Tensor& input) const;

  StepModels& models_;
  const Trial* trial_ = nullptr;  // while the batch runs
  std::map<Place, int> repeats_;
  // The first sight of a value that is not finite and that no op is to blame for. It may yet be a mask.
  std::optional<Blame> bad_input_;
  Site* site_of_bad_input_ = nullptr;  // if it is an explicit cast that made it
  bool was_raised_ = false;
};

// Names a parameter or buffer as its layer and its own name.
Blame blame_state(Cause cause, const std::string& name, const Histogram& histogram);

}  // namespace mezzo
