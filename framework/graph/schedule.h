#pragma once

namespace mezzo {

// A generated kernel's elements as [groups, rows, width], and how threads share them. Each group has `parts` partial
// sums.
struct KernelSchedule {
  int groups;
  int rows;
  int width;
  int parts;
  int lanes;  // of threads along the innermost axis that is longer than 1
  float* sums;
};

}  // namespace mezzo
