#include "mezzo/framework/runtime/util/require.h"

#include <algorithm>
#include <cctype>

#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/index/index.h"
#include "mezzo/ops/index/scattering.h"
#include "mezzo/ops/index/statistics.h"
#include "mezzo/ops/matmul/matmul.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {

namespace {

// The axes that "..." stands for get the labels 1, 2 and so on, from the last.
constexpr size_t kMostUnnamedAxes = 16;

struct Labelled {
  bool has(char label) const { return labels.find(label) != std::string::npos; }
  int axis(char label) const { return static_cast<int>(labels.find(label)); }

  Shape sizes(const std::string& some) const {
    Shape shape;
    for (const char label : some) shape.push_back(tensor.size(axis(label)));
    return shape;
  }

  Tensor arranged(const std::string& order) const {
    std::vector<int> axes;
    for (const char label : order) axes.push_back(axis(label));
    return order == labels ? tensor : permute(tensor, axes);
  }

  void sum_out_all_but(const std::string& needed) {
    std::vector<int> axes;
    for (const char label : labels) {
      if (needed.find(label) == std::string::npos) axes.push_back(axis(label));
    }
    if (!axes.empty()) tensor = sum_along(tensor, axes);
    std::erase_if(labels, [&](char label) { return needed.find(label) == std::string::npos; });
  }

  // Where a label stands twice.
  void take_diagonals() {
    for (size_t second = 0; second < labels.size(); ++second) {
      const int first = axis(labels[second]);
      if (first == static_cast<int>(second)) continue;
      require(tensor.size(first) == tensor.size(static_cast<int>(second)),
              "einsum: the axes of one label differ in shape {}", tensor.shape());
      const char label = labels[second];
      std::vector order = {first, static_cast<int>(second)};
      for (int other = 0; other < tensor.rank(); ++other) {
        if (other != first && other != order[1]) order.push_back(other);
      }
      const Tensor places = arange(0, static_cast<double>(tensor.size(first)), 1, tensor.device());
      tensor = pick_by_indices(permute(tensor, order), {places, places});
      labels = label + labels.erase(second, 1).erase(first, 1);
      second = 0;
    }
  }

  Tensor tensor;
  std::string labels;
};

std::string with_unnamed_axes(std::string term, size_t count) {
  std::string labels;
  for (size_t axis = count; axis > 0; --axis) labels += static_cast<char>(axis);
  const size_t dots = term.find("...");
  return dots == std::string::npos ? term : term.replace(dots, 3, labels);
}

Labelled contracted(Labelled a, Labelled b, const std::string& needed) {
  a.sum_out_all_but(needed + b.labels);
  b.sum_out_all_but(needed + a.labels);
  std::string batch;
  std::string rows;
  std::string inner;
  std::string columns;
  Shape of_a = a.tensor.shape();
  Shape of_b = b.tensor.shape();
  for (const char label : a.labels) {
    (!b.has(label) ? rows : needed.find(label) != std::string::npos ? batch : inner) += label;
    if (!b.has(label)) continue;
    int64_t& own = of_a[a.axis(label)];
    own = of_b[b.axis(label)] = own == 1 ? of_b[b.axis(label)] : own;
  }
  std::ranges::copy_if(b.labels, std::back_inserter(columns), [&](char label) { return !a.has(label); });
  a.tensor = expand(a.tensor, of_a);
  b.tensor = expand(b.tensor, of_b);
  const auto as_matrices = [&](const Labelled& x, const std::string& first, const std::string& second) {
    Shape shape = {numel_of(x.sizes(first)), numel_of(x.sizes(second))};
    if (!batch.empty()) shape.insert(shape.begin(), numel_of(x.sizes(batch)));
    return reshape(x.arranged(batch + first + second), shape);
  };
  const Tensor left = as_matrices(a, rows, inner);
  const Tensor right = as_matrices(b, inner, columns);
  Shape shape = a.sizes(batch + rows);
  std::ranges::copy(b.sizes(columns), std::back_inserter(shape));
  return {reshape(inner.empty() ? left * right : matmul(left, right), shape), batch + rows + columns};
}

}  // namespace

Tensor einsum(std::string_view equation, const std::vector<Tensor>& operands) {
  const std::string text = replaced(std::string(equation), " ", "");
  const size_t arrow = text.find("->");
  const auto check = [&](bool holds) {
    require(holds, "einsum: {:?} does not suit its {} operands and their shapes", equation, operands.size());
  };
  const auto is_label = [](char each) { return std::isalpha(static_cast<unsigned char>(each)) != 0; };
  const auto named_axes = [&](const std::string& term) {
    check(std::ranges::all_of(with_unnamed_axes(term, 0), is_label));
    return with_unnamed_axes(term, 0).size();
  };
  std::vector<Labelled> terms;
  std::string all;
  size_t unnamed = 0;
  const std::string inputs = text.substr(0, arrow);
  for (size_t start = 0; start <= inputs.size();) {
    const std::string term = inputs.substr(start, inputs.find(',', start) - start);
    start += term.size() + 1;
    check(terms.size() < operands.size());
    const Tensor& operand = operands[terms.size()];
    const size_t count = operand.shape().size() - named_axes(term);
    check(count <= kMostUnnamedAxes);
    terms.push_back({operand, with_unnamed_axes(term, count)});
    check(std::ssize(terms.back().labels) == operand.rank());
    all += terms.back().labels;
    unnamed = std::max(unnamed, count);
    terms.back().take_diagonals();
  }
  check(terms.size() == operands.size());

  std::string output = arrow != std::string::npos ? text.substr(arrow + 2) : "";
  if (arrow == std::string::npos) {
    std::ranges::copy_if(all, std::back_inserter(output),
                         [&](char label) { return is_label(label) && std::ranges::count(all, label) == 1; });
    std::ranges::sort(output);
    output = "..." + output;
  }
  named_axes(output);
  output = with_unnamed_axes(output, unnamed);
  check(std::ranges::all_of(output, [&](char label) {
    return std::ranges::count(output, label) == 1 && std::ranges::count(all, label) > 0;
  }));

  Labelled result = terms[0];
  for (size_t i = 1; i < terms.size(); ++i) {
    std::string needed = output;
    for (size_t later = i + 1; later < terms.size(); ++later) needed += terms[later].labels;
    result = contracted(result, terms[i], needed);
  }
  result.sum_out_all_but(output);
  return result.arranged(output);
}

}  // namespace mezzo
