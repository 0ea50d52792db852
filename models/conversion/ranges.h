#pragma once

#include "mezzo/models/conversion/simulation.h"

namespace mezzo {

// Of finite elements.
struct Magnitudes {
  void include(const Tensor& tensor);
  double root_mean_square() const { return count > 0 ? std::sqrt(squares / count) : 0; }

  double largest = 0;
  double squares = 0;
  double count = 0;
};

// What runs in FP32 have shown, over all batches.
struct Ranges {
  explicit Ranges(const InferenceGraph& net);

  // Has the simulation's runs counted here.
  void watch(Simulation& simulation);

  // How many runs of a batch make up so many multiplications. A search is limited by work and not by time, so that it
  // gives the same on any machine.
  int runs_within(double work) const;

  // For each value.
  std::vector<Magnitudes> magnitudes;
  // For each node. A product of a column and a row sums nothing.
  std::vector<double> multiplications;
  std::vector<bool> sums;
  std::vector<bool> has_run;

 private:
  const InferenceGraph& net_;
  int batches_ = 0;
};

}  // namespace mezzo
