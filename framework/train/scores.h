#pragma once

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
  struct Mark {
    float score;
    int32_t index;
    int32_t is_member;
  };

  Totals totals_;
  std::vector<ClassScore> classes_;
  std::vector<Mark> marks_;  // for each class of each image that may have several
};

}  // namespace mezzo
