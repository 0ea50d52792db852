#include "mezzo/models/conversion/ranges.h"

#include <Eigen/Core>
#include <numeric>

#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/framework/tensor/elements.h"

namespace mezzo {

void Magnitudes::include(const Tensor& tensor) {
  constexpr int64_t kGrain = 4 * Elements::kChunk;
  const Elements elements(tensor);
  std::vector<Magnitudes> parts(ceil_div(tensor.numel(), kGrain));
  parallel_for(tensor.numel(), kGrain, [&](int64_t begin, int64_t end) {
    std::vector<float> values = elements.read(begin, end - begin);
    if (!are_finite(values)) std::erase_if(values, [](float each) { return !std::isfinite(each); });
    if (values.empty()) return;
    const Eigen::Map<Eigen::ArrayXf> finite(values.data(), std::ssize(values));
    parts[begin / kGrain] = {finite.abs().maxCoeff(), finite.cast<double>().square().sum(),
                             static_cast<double>(values.size())};
  });
  for (const Magnitudes& part : parts)
    *this = {std::max(largest, part.largest), squares + part.squares, count + part.count};
}

Ranges::Ranges(const InferenceGraph& net)
    : magnitudes(net.value_count()),
      multiplications(net.node_count()),
      sums(net.node_count()),
      has_run(net.node_count()),
      net_(net) {
  for (int value = 0; value < net.value_count(); ++value) {
    if (net.is_float(value) && net.is_constant(value)) magnitudes[value].include(net.graph.fixed[value].compact());
  }
}

void Ranges::watch(Simulation& simulation) {
  simulation.on_value = [this](int value, const Tensor& tensor) {
    if (net_.varies[value] || !has_run[net_.makers[value]]) magnitudes[value].include(tensor);
  };
  simulation.on_node = [this](int node, const OnnxValues& inputs, const OnnxValues& outputs) {
    const double count = net_.results_of(node).empty() ? 0 : multiplications_of(net_.node(node), inputs, outputs);
    multiplications[node] += count;
    sums[node] =
        sums[node] ||
        (count > 0 && (count > static_cast<double>(outputs[0].numel()) || net_.node(node).op.starts_with("Conv")));
    has_run[node] = true;
    if (node + 1 == net_.node_count()) ++batches_;
  };
}

int Ranges::runs_within(double work) const {
  constexpr double kWorkOfAnElement = 30;
  constexpr double kWorkOfANode = 1e6;
  double of_all = std::reduce(multiplications.begin(), multiplications.end());
  double of_each = kWorkOfANode * (net_.node_count() + 1000);
  for (int value = 0; value < net_.value_count(); ++value)
    (net_.varies[value] ? of_all : of_each) += kWorkOfAnElement * magnitudes[value].count;
  return static_cast<int>(work / (of_all / std::max(batches_, 1) + of_each));
}

}  // namespace mezzo
