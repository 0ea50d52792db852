#include "mezzo/framework/runtime/thread_pool.h"
#include "mezzo/framework/tensor/elements.h"
#include "mezzo/ops/row_norm/cpu_rows.h"
#include "mezzo/ops/row_norm/group_kernels.h"

namespace mezzo {
namespace {

std::vector<float> read_group(const Elements& from, const GroupShape& shape, int64_t group) {
  std::vector<float> values(shape.size);
  for (int64_t i = 0; i < shape.size; i += shape.run())
    from.read(shape.offset_of(group, i), std::span(values).subspan(i, shape.run()));
  return values;
}

void write_group(const Elements& to, const GroupShape& shape, int64_t group, const std::vector<float>& values) {
  for (int64_t i = 0; to && i < shape.size; i += shape.run())
    to.write(shape.offset_of(group, i), std::span(values).subspan(i, shape.run()));
}

}  // namespace

void normalize_groups(Cpu, const GroupNormTask& task, const Tensor& bias, const Tensor& out) {
  const GroupShape& shape = task.shape;
  const std::vector<float> weights = vector_or(task.weight, shape.channels, 1);
  const std::vector<float> shifts = vector_or(bias, shape.channels, 0);
  const Elements from(task.x);
  const Elements to(out);
  auto* scales = task.scales.data<RowScale>();
  parallel_for(shape.count, 1, [&](int64_t group, int64_t) {
    std::vector<float> values = read_group(from, shape, group);
    const RowScale& scale = scales[group] = measure_row(task.rule, values);
    for (int64_t i = 0; i < shape.size; ++i)
      values[i] =
          scale.normalized(values[i]) * weights[shape.channel_of(group, i)] + shifts[shape.channel_of(group, i)];
    write_group(to, shape, group, values);
  });
}

void group_norm_gradient(Cpu, const GroupNormTask& task, const Tensor& dy, const Tensor& dx, const Tensor& products) {
  const GroupShape& shape = task.shape;
  const std::vector<float> weights = vector_or(task.weight, shape.channels, 1);
  const Elements inputs(task.x);
  const Elements gradients(dy);
  const Elements to_input(dx);
  const Elements to_products(products);
  const auto* scales = task.scales.data<RowScale>();
  parallel_for(shape.count, 1, [&](int64_t group, int64_t) {
    const std::vector<float> x = read_group(inputs, shape, group);
    std::vector<float> g = read_group(gradients, shape, group);
    std::vector<float> terms(shape.size);
    for (int64_t i = 0; i < shape.size; ++i) {
      terms[i] = g[i] * scales[group].normalized(x[i]);
      g[i] *= weights[shape.channel_of(group, i)];
    }
    send_row_back(task.rule, scales[group], x, g);
    write_group(to_input, shape, group, g);
    write_group(to_products, shape, group, terms);
  });
}

}  // namespace mezzo
