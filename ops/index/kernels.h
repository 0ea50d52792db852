#pragma once

#include <cmath>
#include "mezzo/framework/kernels/rules.h"
#include "mezzo/ops/elementwise/integer.h"
#include "mezzo/ops/reduce/kernels.h"

namespace mezzo {

enum class Combining : uint8_t { kWrite, kAdd, kMultiply, kMaximum, kMinimum };

// Ties a tensor [groups, count, width] to the elements that it names in another, the table.
struct Picking {
  // In the table; -1 for an index that is out of range. `column` counts the elements of the other axes.
  MEZZO_PORTABLE int64_t source_of(int64_t column, int64_t place) const {
    const auto index = indices.get<int64_t>(is_per_element ? picked.offset_of(column, place) : place);
    const bool is_known = index >= -table.length && index < table.length;
    flag.raise_if(!is_known);
    return is_known ? table.offset_of(column, index < 0 ? index + table.length : index) : -1;
  }

  AxisView table;
  AxisView picked;
  bool is_per_element;
  AnyElements indices;
  OverflowFlag flag;
};

struct PickPass {
  MEZZO_PORTABLE void at(int64_t i) const {
    const int64_t width = picking.picked.width;
    const int64_t row = i / width;
    const int64_t source =
        picking.source_of(row / picking.picked.length * width + i % width, row % picking.picked.length);
    source < 0 ? out.set(i, NAN) : out.copy(i, table, source);
  }

  Picking picking;
  AnyElements table;
  AnyElements out;
  int64_t size;
};

// For a table of one group: the rows that are picked.
struct RowIdsPass {
  MEZZO_PORTABLE void at(int64_t i) const {
    const int64_t source = picking.source_of(0, i);
    ids[i] = static_cast<int32_t>(source < 0 ? source : source / picking.table.width);
  }

  Picking picking;
  int32_t* ids;
  int64_t size;
};

// Each index has a column to itself, and goes through it in order: no atomics, and the same bits in each run.
struct ScatterPass {
  MEZZO_PORTABLE void at(int64_t column) const {
    table.is_floating() ? scatter<float>(column) : scatter<int64_t>(column);
  }

  template <class T>
  MEZZO_PORTABLE void scatter(int64_t column) const {
    for (int64_t place = 0; place < picking.picked.length; ++place) {
      const int64_t target = picking.source_of(column, place);
      if (target >= 0)
        table.set(target, combined(table.get<T>(target), values.get<T>(picking.picked.offset_of(column, place))));
    }
  }

  MEZZO_PORTABLE float combined(float a, float b) const {
    constexpr Op kOps[] = {Op::kWhere, Op::kAdd, Op::kMultiply, Op::kMaximum, Op::kMinimum};
    return value_of(kOps[static_cast<int>(combining)], a, b, 0);
  }

  MEZZO_PORTABLE int64_t combined(int64_t a, int64_t b) const {
    constexpr IntegerOp kOps[] = {IntegerOp::kWhere, IntegerOp::kAdd, IntegerOp::kMultiply, IntegerOp::kMaximum,
                                  IntegerOp::kMinimum};
    return integer_value(kOps[static_cast<int>(combining)], a, b, false);
  }

  Picking picking;
  Combining combining;
  AnyElements values;
  AnyElements table;
  int64_t size;
};

// A round of merge sort over the last axis: each element finds its place by a binary search of the neighbouring run.
struct MergePass {
  MEZZO_PORTABLE void at(int64_t i) const {
    const int64_t start = i - i % length;
    const int64_t place = i - start;
    const int64_t own = place / run * run;
    const int64_t other = (place / run ^ 1) * run;
    const auto index_at = [&](int64_t position) { return run == 1 ? position : from[start + position]; };
    int64_t before = 0;
    for (int64_t end = other + run < length ? run : length - other; before < end;) {
      const int64_t middle = (before + end) / 2;
      precedes(start, index_at(other + middle), index_at(place)) ? before = middle + 1 : end = middle;
    }
    to[start + (own < other ? own : other) + place - own + before] = index_at(place);
  }

  MEZZO_PORTABLE bool precedes(int64_t start, int64_t a, int64_t b) const {
    const int order = x.is_floating() ? compared<float>(start + a, start + b) : compared<int64_t>(start + a, start + b);
    return order == 0 ? a < b : (order < 0) != descending;
  }

  template <class T>
  MEZZO_PORTABLE int compared(int64_t first, int64_t second) const {
    const T a = x.get<T>(first);
    const T b = x.get<T>(second);
    return a < b   ? -1
           : a > b ? 1
                   : static_cast<int>(std::isnan(static_cast<float>(a))) -
                         static_cast<int>(std::isnan(static_cast<float>(b)));
  }

  AnyElements x;
  int64_t length;
  int64_t run;
  bool descending;
  const int64_t* from;
  int64_t* to;
  int64_t size;
};

}  // namespace mezzo
