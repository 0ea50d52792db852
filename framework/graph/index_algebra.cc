#include "mezzo/framework/graph/index_algebra.h"

#include <map>

namespace mezzo {
namespace {

// offset + the sum of its digits, each of which is (variable / divisor % size) * stride.
struct MixedRadix {
  struct Digit {
    int variable;
    int64_t divisor;
    int64_t size;
    int64_t stride;
  };

  void add(const MixedRadix& other, int64_t factor) {
    offset += other.offset * factor;
    for (Digit digit : other.digits) {
      digit.stride *= factor;
      if (digit.stride != 0 && digit.size > 1) digits.push_back(digit);
    }
  }
  int64_t bound() const {
    int64_t largest = offset;
    for (const Digit& digit : digits) largest += (digit.size - 1) * digit.stride;
    return largest + 1;
  }

  std::vector<Digit> digits;
  int64_t offset = 0;
};

class IndexAlgebra {
 public:
  explicit IndexAlgebra(const Program& program) {
    std::vector<MixedRadix> places = {as_variable({{{0, 1, 1}}}, program.count)};
    closed_.indices.push_back({sum_of(places[0])});
    for (const Program::Index& index : std::span(program.indices).subspan(1)) {
      MixedRadix rest = places[index.parent];
      MixedRadix place{.offset = index.offset};
      std::optional<int> column;
      if (const auto& window = index.window) {
        MixedRadix within = split(rest, window->row);
        within.offset -= window->begin;
        const int64_t width = window->end - window->begin;
        if (!program.starts_pairs(index)) {
          place = as_variable(sum_of(within), width);
          column = place.digits[0].variable;
        }
        place.add(rest, width);
      }
      for (const Program::Index::Axis& axis : index.axes)
        place.add(&axis == &index.axes.back() ? rest : split(rest, axis.size), axis.stride);
      closed_.indices.push_back({sum_of(place), column});
      places.push_back(std::move(place));
    }
  }

  ClosedIndices take() { return std::move(closed_); }

 private:
  // It needs no remainder taken.
  bool is_outermost(const MixedRadix::Digit& digit) const {
    return digit.divisor * digit.size >= closed_.variables[digit.variable].bound;
  }

  // The outer quotients come first, so that sums which differ only further in share their start.
  QuotientSum sum_of(const MixedRadix& number) const {
    std::map<std::pair<int, int64_t>, int64_t> factors;
    for (const MixedRadix::Digit& digit : number.digits) {
      factors[{digit.variable, -digit.divisor}] += digit.stride;
      if (!is_outermost(digit)) factors[{digit.variable, -digit.divisor * digit.size}] -= digit.stride * digit.size;
    }
    QuotientSum sum{.offset = number.offset};
    for (const auto& [key, factor] : factors) {
      if (factor != 0) sum.terms.push_back({key.first, -key.second, factor});
    }
    return sum;
  }

  MixedRadix as_variable(QuotientSum value, int64_t bound) {
    return {{{number_of(closed_.variables, {std::move(value), bound}), 1, bound, 1}}};
  }

  // Returns the remainder and leaves the quotient in `number`.
  MixedRadix split(MixedRadix& number, int64_t size) {
    MixedRadix low{.offset = number.offset % size};
    MixedRadix high{.offset = number.offset / size};
    for (const MixedRadix::Digit& digit : number.digits) {
      const auto& [variable, divisor, own_size, stride] = digit;
      const int64_t cut = size % stride == 0 ? size / stride : own_size;
      if (stride % size == 0) {
        high.digits.push_back({variable, divisor, own_size, stride / size});
      } else if (cut < own_size && (own_size % cut == 0 || is_outermost(digit))) {
        low.digits.push_back({variable, divisor, cut, stride});
        high.digits.push_back({variable, divisor * cut, ceil_div(own_size, cut), 1});
      } else {
        low.digits.push_back(digit);
      }
    }
    // With a carry from the one to the other, the number must really be divided.
    if (low.bound() > size) return split(number = as_variable(sum_of(number), number.bound()), size);
    number = std::move(high);
    return low;
  }

  ClosedIndices closed_;
};

}  // namespace

ClosedIndices in_closed_form(const Program& program) { return IndexAlgebra(program).take(); }

}  // namespace mezzo
