#pragma once

#include <deque>
#include <span>

#include "mezzo/framework/train/evaluate.h"

namespace mezzo {

// Adds an evaluation up, batch by batch.
class Scores {
 public:
  // `loss` is the batch's mean, and `outputs` has a row for each of its labels.
  void add_classes(std::span<const float> outputs, std::span<const float> labels, double loss);
  void add_label_sets(std::span<const float> outputs, std::span<const float> targets, int64_t rows, double loss);
  void add_others(int64_t rows, double loss);

  // Of all ranks.
  Evaluation total(const Group& group) const;

  int64_t widened_batches = 0;

 private:
  struct Totals {
    double loss = 0;
    int64_t images = 0;
    int64_t ranked = 0;  // that have one class
    int64_t in_top5 = 0;
    int64_t widened_batches = 0;
  };
  // The scores of a class, where an image may have several. A deque holds no spare room, and never moves them.
  struct Ranking {
    std::deque<float> members;
    std::deque<float> others;
  };

  static double average_precision(const Ranking& own, const Group& group);

  Totals totals_;
  std::vector<ClassScore> classes_;
  std::vector<Ranking> rankings_;
};

}  // namespace mezzo
