#pragma once

#include "mezzo/framework/kernels/map.h"

namespace mezzo {

// One step's elementwise work, in FP32. Rows of gates are [4, hidden].

struct LstmStep {
  Tensor gates;      // in: the input's GEMM; out: the sums that backward starts from, rounded
  Tensor recurrent;  // the hidden state's GEMM
  Tensor bias;
  Tensor cell_before;
  Tensor cell;
  Tensor hidden;
};
void lstm_step(Cpu, const LstmStep& step);
void lstm_step(Cuda, const LstmStep& step);

struct LstmStepBack {
  Tensor gates;
  Tensor cell_before;
  Tensor from_output;
  Tensor from_next_step;
  Tensor of_cell;  // FP32; becomes that of the cell before
  Tensor of_gates;
};
void lstm_step_back(Cpu, const LstmStepBack& step);
void lstm_step_back(Cuda, const LstmStepBack& step);

inline constexpr int kGates = 4;

class LstmUnit {
 public:
  // A gate would turn a sum that overflowed into a plausible 0 or 1, so it is turned into NaN.
  MEZZO_PORTABLE LstmUnit(const float (&sums)[kGates], float cell_before)
      : input_(logistic(sums[0])),
        forget_(logistic(sums[1])),
        proposal_(tanhf(sums[2])),
        output_(logistic(sums[3])),
        before_(cell_before),
        cell_(forget_ * before_ + input_ * proposal_ + (sums[0] * 0 + sums[1] * 0 + sums[2] * 0 + sums[3] * 0)) {}

  MEZZO_PORTABLE float cell() const { return cell_; }
  MEZZO_PORTABLE float hidden() const { return output_ * tanhf(cell_); }

  // Returns the gradient of the cell before.
  MEZZO_PORTABLE float send_back(float of_hidden, float of_cell, float (&of_sums)[kGates]) const {
    const float squashed = tanhf(cell_);
    of_cell += of_hidden * output_ * (1 - squashed * squashed);
    of_sums[0] = of_cell * proposal_ * input_ * (1 - input_);
    of_sums[1] = of_cell * before_ * forget_ * (1 - forget_);
    of_sums[2] = of_cell * input_ * (1 - proposal_ * proposal_);
    of_sums[3] = of_hidden * squashed * output_ * (1 - output_);
    return of_cell * forget_;
  }

 private:
  float input_;
  float forget_;
  float proposal_;
  float output_;
  float before_;
  float cell_;
};

}  // namespace mezzo
