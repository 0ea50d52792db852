#pragma once

#include <limits>
#include <utility>

#include "mezzo/ops/batch_norm/kernels.h"

namespace mezzo {

struct ConvAxis {
  int64_t length;
  int64_t filter;
  int64_t stride;
  int64_t padding;
  int64_t dilation;

  constexpr int64_t reach() const { return (filter - 1) * dilation + 1; }
  constexpr int64_t out_length() const { return (length + 2 * padding - reach()) / stride + 1; }
  // Whether every input is sure to meet the filter.
  constexpr bool reads_all() const {
    return (stride == 1 && (dilation == 1 || out_length() >= dilation)) ||
           (dilation == 1 && filter >= stride && (out_length() - 1) * stride + filter - padding >= length);
  }
};

struct ConvGeometry {
  int64_t batch;
  ConvAxis rows;
  ConvAxis columns;
  int64_t in_channels;
  int64_t out_channels;
  int64_t groups;

  Shape x_shape() const { return {batch, rows.length, columns.length, in_channels}; }
  Shape weight_shape() const { return {out_channels, rows.filter, columns.filter, in_channels / groups}; }
  Shape y_shape() const { return {batch, rows.out_length(), columns.out_length(), out_channels}; }
  int64_t in_elements() const { return batch * rows.length * columns.length * in_channels; }
  int64_t out_pixels() const { return batch * rows.out_length() * columns.out_length(); }
  // How many inputs one output reads.
  int64_t patch_size() const { return rows.filter * columns.filter * in_channels / groups; }
  bool is_pointwise(int64_t stride) const {
    const auto fits = [&](const ConvAxis& axis) {
      return axis.filter == 1 && axis.padding == 0 && axis.stride == stride;
    };
    return groups == 1 && fits(rows) && fits(columns);
  }
  // Of a pointwise one: the same on just the pixels that it reads.
  ConvGeometry dense() const {
    return {batch, {rows.out_length(), 1, 1, 0, 1}, {columns.out_length(), 1, 1, 0, 1}, in_channels, out_channels, 1};
  }
  // Of any one pass.
  double flops() const {
    return 2.0 * static_cast<double>(out_pixels() * out_channels) * static_cast<double>(patch_size());
  }
};

enum class ConvPass : uint8_t { kForward, kInputGradient, kWeightGradient };

// One of a convolution's three GEMMs. Each takes two of x, weight and dy, adds up in FP32 and rounds once.
struct ConvTask {
  ConvPass pass;
  ConvGeometry geometry;
  DType dtype;
  Device device;
  bool tf32;
  Tensor x;
  Tensor weight;
  Tensor dy;
  // Also do batch norm's sum_moments() on the output, or its run_backward_epilogue() on the dgrad.
  bool with_sums;
  BackwardEpilogue epilogue;

  // The rest is for the streaming kernel alone.
  // Of a dgrad: more channels after dy's own, for which the weight has more filters.
  Tensor more_dy;
  // A norm's table, which is applied to the sums before they round.
  Tensor coefficients;
  // Of a dgrad: it is added at every second pixel of every second row, in place of the backward epilogue's `other`.
  Tensor sparse_addend;

  static constexpr uint64_t kUndated = std::numeric_limits<uint64_t>::max();
  // The count of launches_so_far() once the weight was there. After one more, a kernel may read it ahead of its turn.
  uint64_t weight_dates_from = kUndated;
  // Likewise for x and dy, of a wgrad.
  uint64_t operands_date_from = kUndated;

  bool must_stream() const { return coefficients.defined() || sparse_addend.defined(); }

  // With room for that many parts of sums, if they are wanted.
  WithSums new_result(int64_t parts = 1) const {
    const Shape shapes[] = {geometry.y_shape(), geometry.x_shape(), geometry.weight_shape()};
    const Tensor values = Tensor::empty(shapes[static_cast<int>(pass)], dtype, device);
    return {values, with_sums ? Tensor::empty({parts, 2, values.size(-1)}, DType::kFloat32, device) : Tensor()};
  }
};
WithSums convolve(Cpu, const ConvTask& task);
WithSums convolve(Cuda, const ConvTask& task);
void convolve_depthwise(Cpu, const ConvTask& task, const Tensor& result);

// A task with sums as two kernels: the fallback that every device has.
template <class Backend>
WithSums convolve_then_sum(Backend backend, ConvTask task) {
  task.with_sums = false;
  const BackwardEpilogue epilogue = std::exchange(task.epilogue, {});
  const Tensor result = convolve(backend, task).values;
  return task.pass == ConvPass::kForward ? sum_moments(backend, result)
                                         : run_backward_epilogue(backend, result, epilogue);
}

}  // namespace mezzo
