// A program's indices in closed form. Views of one tensor mostly divide its elements by the same few sizes, so all
// their places are sums of the same few quotients. Step by step, the divisions would cost more than the loads.

#pragma once

#include <vector>

#include "mezzo/framework/graph/program.h"

namespace mezzo {

// offset + the sum of factor * (variable / divisor), modulo 2^32.
struct QuotientSum {
  struct Term {
    auto operator<=>(const Term&) const = default;

    int variable;
    int64_t divisor;
    int64_t factor;
  };
  bool operator==(const QuotientSum&) const = default;

  std::vector<Term> terms;
  int64_t offset = 0;
};

struct ClosedIndices {
  // Of earlier variables. The first counts the program's elements.
  struct Variable {
    bool operator==(const Variable&) const = default;

    QuotientSum value;
    int64_t bound;  // which it is below, wherever an index that uses it has a place
  };
  struct Index {
    QuotientSum place;
    // Of a window: the index has a place where its parent has one, and this variable is below its bound.
    std::optional<int> column;
  };

  std::vector<Variable> variables;
  std::vector<Index> indices;
};

ClosedIndices in_closed_form(const Program& program);

}  // namespace mezzo
