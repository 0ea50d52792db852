#include "mezzo/framework/graph/index_algebra.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>
#include <set>

namespace mezzo {
namespace {

using Index = Program::Index;
using Places = std::vector<int64_t>;  // of each index, or -1

Places step_by_step(const Program& program, int64_t element) {
  Places places = {element};
  for (const Index& index : std::span(program.indices).subspan(1)) {
    int64_t rest = places[index.parent];
    int64_t place = index.offset;
    if (const auto& window = index.window) {
      const auto [row, begin, end] = *window;
      const bool is_inside = rest % row >= begin && rest % row < end;
      place = is_inside ? rest / row * (end - begin) + rest % row - begin : -1;
    }
    for (const auto& [size, stride] : index.axes) place += std::exchange(rest, rest / size) % size * stride;
    places.push_back(places[index.parent] < 0 ? -1 : place);
  }
  return places;
}

Places by_quotients(const Program& program, const ClosedIndices& closed, int64_t element) {
  std::vector<uint32_t> variables = {static_cast<uint32_t>(element)};
  const auto value_of = [&](const QuotientSum& sum) {
    int64_t total = sum.offset;
    for (const auto& [variable, divisor, factor] : sum.terms) total += variables.at(variable) / divisor * factor;
    return static_cast<uint32_t>(total);
  };
  for (const auto& variable : std::span(closed.variables).subspan(1)) variables.push_back(value_of(variable.value));
  Places places = {element};
  for (const auto& [place, column] : std::span(closed.indices).subspan(1)) {
    const bool is_inside = places[program.indices[places.size()].parent] >= 0 &&
                           (!column || variables[*column] < closed.variables[*column].bound);
    places.push_back(is_inside ? int64_t{value_of(place)} : -1);
  }
  return places;
}

// Each is a window, or any reshape of its parent's tensor with permuted, sliced and repeated axes.
Program random_views(std::mt19937& random) {
  const auto below = [&](int64_t bound) { return static_cast<int64_t>(random() % bound); };
  const auto divisor_of = [&](int64_t number) { return std::gcd(number, 1 + below(24)); };
  Program program{.count = (1 + below(6)) * (1 + below(6)) * (1 + below(12)), .pack = 1};
  std::vector<int64_t> sizes = {program.count};
  while (sizes.size() < 7) {
    Index index{.parent = static_cast<int>(sizes.size() - 1 - below(std::min<int64_t>(std::ssize(sizes), 2)))};
    int64_t left = sizes[index.parent];
    int64_t size = 1;
    if (below(3) == 0) {
      const int64_t row = divisor_of(left);
      const int64_t begin = below(row);
      const int64_t width = 1 + below(row - begin);
      index.window = {row, begin, begin + width};
      size = left / row * width;
    } else {
      for (int axis = 0; axis < 3; ++axis) left /= index.axes.emplace_back(divisor_of(left)).size;
      index.axes.push_back({left});
      std::array order = {0, 1, 2, 3};
      std::ranges::shuffle(order, random);
      for (const int axis : order) {
        if (below(6) == 0) continue;
        const int64_t step = below(8) == 0 ? 2 : 1;
        const int64_t spare = below(3) == 0 ? 1 + below(3) : 0;
        index.axes[axis].stride = size * step;
        index.offset += size * below(spare + 1);
        size *= index.axes[axis].size * step + spare;
      }
    }
    program.indices.push_back(index);
    sizes.push_back(size);
  }
  return program;
}

TEST(IndexAlgebra, GivesThePlacesOfRandomViews) {
  for (unsigned seed = 0; seed < 3000; ++seed) {
    std::mt19937 random(seed);
    const Program program = random_views(random);
    const ClosedIndices closed = in_closed_form(program);
    for (int64_t element = 0; element < program.count; ++element)
      ASSERT_EQ(by_quotients(program, closed, element), step_by_step(program, element)) << "seed " << seed;
  }
}

// [2, 4 heads, 10, 16] of a projection's [2, 10, 4, 16], a table [10, 16], and the two halves of each head exchanged.
TEST(IndexAlgebra, ARotaryEmbeddingDividesOnceForEachAxis) {
  const auto heads = [](int64_t width) { return std::vector<Index::Axis>{{width, 1}, {10, 64}, {4, 16}, {2, 640}}; };
  const Program program{.count = 1280,
                        .indices = {{},
                                    {.axes = heads(16)},
                                    {.axes = {{160, 1}, {8, 0}}},
                                    {.window = {{16, 0, 8}}},
                                    {.parent = 3, .axes = heads(8), .offset = 8},
                                    {.window = {{16, 8, 16}}},
                                    {.parent = 5, .axes = heads(8)}}};
  const ClosedIndices closed = in_closed_form(program);
  std::set<std::pair<int, int64_t>> divisions;
  for (const ClosedIndices::Index& index : closed.indices) {
    for (const QuotientSum::Term& term : index.place.terms) {
      if (term.divisor > 1) divisions.emplace(term.variable, term.divisor);
    }
  }
  EXPECT_EQ(divisions, (decltype(divisions){{0, 16}, {0, 160}, {0, 640}}));
}

}  // namespace
}  // namespace mezzo
