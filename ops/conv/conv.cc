#include "mezzo/ops/conv/conv.h"
#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/autograd/node.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/graph/by_products.h"
#include "mezzo/framework/graph/light_ops.h"
#include "mezzo/framework/graph/patterns.h"
#include "mezzo/framework/graph/recompute.h"
#include "mezzo/framework/runtime/device/side_branch.h"
#include "mezzo/framework/runtime/execution.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/conv/kernels.h"
#include "mezzo/ops/conv/task.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/shape/padding.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {
namespace {

Tensor weight_gradient(ConvTask task) {
  task.pass = ConvPass::kWeightGradient;
  materialize(task.x);  // if it is recomputed
  return run_conv(task).values;
}

// It starts behind the dgrad, and so runs beside the passes of the batch norm that reads that one.
struct WgradAside {
  Tensor compute() const {
    Tensor result;
    run_on_side_branch(task.device, [&] { result = weight_gradient(task); });
    return result;
  }

  ConvTask task;
};

void run_backward(ConvTask task, Gradients& gradients) {
  if (gradients.start_recording()) return send_between_operands(task, ConvOperand::kOutput, gradients);
  task.dy = gradients.of_output();
  materialize(task.dy);
  // A larger GEMM gains little from the gaps that it fills, and its operands would be held for longer.
  constexpr int64_t kMaxSideElements = 1 << 25;
  Tensor aside;
  if (gradients.is_leaf(1) && task.device.is_cuda() &&
      std::max(task.dy.numel(), task.geometry.in_elements()) <= kMaxSideElements) {
    WgradAside wgrad{task};
    if (!node_of(task.x))
      if_cuda(task.device, [&](auto cuda) { wgrad.task.operands_date_from = launches_so_far(cuda); });
    gradients.set(1, aside = add_task(wgrad, task.weight, {.gains_by_waiting = [] { return true; }}));
  } else if (gradients.wanted(1)) {
    gradients.set(1, weight_gradient(task));
  }
  if (!gradients.wanted(0)) return;
  task.pass = ConvPass::kInputGradient;
  task.x = {};
  send_to_input(std::move(task), gradients, aside);
}

Tensor convolve_on_tape(const Tensor& x, const Tensor& weight, const ConvGeometry& geometry, bool tf32) {
  if (Tensor result = fused(ConvCall{x, weight, geometry}); result.defined()) return result;
  const Tensor recomputed = recomputed_by_reader(x);
  materialize(weight);
  ConvTask task{.pass = ConvPass::kForward,
                .geometry = geometry,
                .dtype = x.dtype(),
                .device = x.device(),
                .tf32 = tf32,
                .weight = weight.detach()};
  if_cuda(task.device, [&](auto cuda) { task.weight_dates_from = launches_so_far(cuda); });
  materialize(x);
  if (!geometry.rows.reads_all() || !geometry.columns.reads_all()) check_if_unchecked(x);
  task.x = x.detach();
  const Tensor y =
      add_node(make_node(ConvPassTask{task}, geometry.y_shape(), task.dtype, task.device, {Laziness::kOnTape}));
  if (!is_recording(weight) || recomputed.defined()) task.x = is_recording(weight) ? recomputed : Tensor();
  return record(name_of(Op::kConv2d), OverflowCheck::kSpreads, y, {x, weight},
                [task](Gradients& gradients) { run_backward(task, gradients); });
}

ConvGeometry geometry_of(const Tensor& x, const Tensor& weight, const Conv2dOptions& options) {
  constexpr int64_t kLimit = int64_t{1} << 31;
  const auto& [stride, padding, dilation, groups, bias] = options;
  require(x.rank() == 4 && weight.rank() == 4,
          "conv2d: the input {} and weight {} must be [batch, height, width, in] and [out, height, width, in / groups]",
          x.shape(), weight.shape());
  require(groups >= 1 && x.size(3) % groups == 0 && weight.size(0) % groups == 0,
          "conv2d: {} groups do not divide {} input and {} output channels", groups, x.size(3), weight.size(0));
  require(x.size(3) / groups == weight.size(3),
          "conv2d: the input {} has {} channels per group, but the weight {} takes {}", x.shape(), x.size(3) / groups,
          weight.shape(), weight.size(3));
  ConvGeometry geometry{x.size(0),
                        {x.size(1), weight.size(1), stride.height, padding.height, dilation.height},
                        {x.size(2), weight.size(2), stride.width, padding.width, dilation.width},
                        x.size(3),
                        weight.size(0),
                        groups};
  require(weight.numel() > 0, "conv2d: the weight {} has no elements", weight.shape());
  for (ConvAxis* each : {&geometry.rows, &geometry.columns}) {
    ConvAxis& axis = *each;
    const bool is_same = axis.padding == kSamePadding;
    if (is_same) axis.padding = 0;
    require(std::min({axis.stride, axis.dilation, axis.padding + 1}) >= 1 &&
                std::max({axis.stride, axis.dilation, axis.padding, axis.filter}) < kLimit,
            "conv2d: stride {} and dilation {} must be 1 or more, and padding {} 0 or more, all below 2^31",
            axis.stride, axis.dilation, axis.padding);
    if (is_same) {
      const int64_t zeros =
          std::max<int64_t>((ceil_div(axis.length, axis.stride) - 1) * axis.stride + axis.reach() - axis.length, 0);
      axis.padding = zeros / 2;
      axis.length += zeros % 2;
    }
    require(axis.reach() <= axis.length + 2 * axis.padding, "conv2d: the weight {} does not fit the padded input {}",
            weight.shape(), x.shape());
  }
  if (bias.defined()) {
    require(bias.shape() == Shape{weight.size(0)}, "conv2d: the bias has shape {}, not [{}]", bias.shape(),
            weight.size(0));
  }
  return geometry;
}

// As ONNX names them.
Attributes attributes_of(const ConvGeometry& geometry, const Tensor& x) {
  const auto& [batch, rows, columns, in, out, groups] = geometry;
  return {{"kernel_shape", Shape{rows.filter, columns.filter}},
          {"strides", Shape{rows.stride, columns.stride}},
          {"pads", Shape{rows.padding, columns.padding, rows.padding + rows.length - x.size(1),
                         columns.padding + columns.length - x.size(2)}},
          {"dilations", Shape{rows.dilation, columns.dilation}},
          {"group", groups}};
}

ConvGeometry padded_for_tensor_cores(ConvGeometry geometry) {
  const int64_t in = geometry.in_channels / geometry.groups;
  const int64_t out = geometry.out_channels / geometry.groups;
  // Narrow groups have kernels of their own, and padding would multiply their memory.
  if (geometry.groups > 1 && std::min(in, out) <= kTensorCoreMultiple) return geometry;
  geometry.in_channels = geometry.groups * (in <= 4 ? 4 : round_up(in, kTensorCoreMultiple));
  geometry.out_channels = geometry.groups * round_up(out, kTensorCoreMultiple);
  return geometry;
}

// The convolution that the kernels run, and each group's channels before and after padding.
struct PaddedConv {
  PaddedConv(const ConvGeometry& given, Device device, const OpTypes& types)
      : geometry(wants_padding(device, types) ? padded_for_tensor_cores(given) : given),
        in{given.in_channels / given.groups, geometry.in_channels / given.groups},
        out{given.out_channels / given.groups, geometry.out_channels / given.groups},
        dtype(types.input) {}

  // New filters go at the end of each group, which takes a second step unless there is one group.
  Tensor filters(const Tensor& weight) const {
    Shape wider = geometry.weight_shape();
    if (geometry.groups > 1) wider[0] = weight.size(0);
    return resize_rows(resize_rows(weight, in, wider, dtype),
                       {out.from * geometry.patch_size(), out.to * geometry.patch_size()}, geometry.weight_shape(),
                       dtype);
  }

  ConvGeometry geometry;
  RowWidths in;
  RowWidths out;
  DType dtype;
};

// A by-product of an FP32 activation: its cast, for as long as a convolution keeps that.
struct NarrowedInput {
  std::weak_ptr<Storage> storage;
  DType dtype;
};

// So parallel branches store one copy. Each has its own entry on the tape, and their gradients add up in FP32.
Tensor operand_of(const Tensor& x, const PaddedConv& padded) {
  Tensor own = resize_rows(x, padded.in, padded.geometry.x_shape(), padded.dtype);
  if (own.dtype() == x.dtype() || !light_node_of(own) || !x.impl().node || x.impl().node->is_leaf()) return own;
  const NarrowedInput* earlier = by_product_of<NarrowedInput>(x);
  const auto storage = earlier != nullptr && earlier->dtype == own.dtype() ? earlier->storage.lock() : nullptr;
  if (storage && !storage->pending) {
    note_checked(own);
    materialize_as(own, tensor_on(storage, 0, own.shape(), own.dtype()));
  } else {
    attach(x, NarrowedInput{own.impl().storage, own.dtype()});
  }
  return own;
}

Tensor with_bias(const Tensor& y, const Tensor& bias) { return bias.defined() ? y + cast(bias, y.dtype()) : y; }

template <class Convolve>
Tensor along_one_row(std::string_view op, const Tensor& x, const Tensor& weight, const Conv1dOptions& options,
                     Convolve convolve) {
  require(x.rank() == 3 && weight.rank() == 3, "{}: the input {} and weight {} must have three axes", op, x.shape(),
          weight.shape());
  const Tensor y =
      convolve(reshape(x, {x.size(0), 1, x.size(1), x.size(2)}),
               reshape(transpose(weight, 1, 2), {weight.size(0), 1, weight.size(2), weight.size(1)}),
               {{1, options.stride}, {0, options.padding}, {1, options.dilation}, options.groups, options.bias});
  return reshape(y, {y.size(0), y.size(2), y.size(3)});
}

// The kernels pad both ends alike, so an odd row or column of zeros is stored.
Tensor with_odd_zeros(const Tensor& x, const ConvGeometry& geometry) {
  const Shape shape = geometry.x_shape();
  const int64_t row = shape[2] * shape[3];
  const Tensor wider =
      resize_rows(x, {x.size(2) * shape[3], row}, {shape[0], x.size(1), shape[2], shape[3]}, x.dtype());
  return resize_rows(wider, {x.size(1) * row, shape[1] * row}, shape, x.dtype());
}

// A parameter that was not declared a filter shows here that it is one.
void mark_as_filter(const Tensor& weight) {
  if (std::exchange(weight.impl().layout, FileLayout::kFilter) == FileLayout::kUndecided)
    weight.copy_from(permute(weight.detach(), {0, 2, 3, 1}));
}

}  // namespace

Tensor conv2d(const Tensor& input, const Tensor& weight, const Conv2dOptions& options) {
  if (is_graph_read())
    return as_node({"conv2d", {input, weight, options.bias}, attributes_of(geometry_of(input, weight, options), input)},
                   [&] { return conv2d(input, weight, options); });
  const ConvGeometry given = geometry_of(input, weight, options);
  mark_as_filter(weight);
  const OpTypes types = types_for(Op::kConv2d, {input, weight});
  if (input.numel() == 0)
    return with_bias(record_constant(name_of(Op::kConv2d), given.y_shape(), types.output, {input, weight}),
                     options.bias);
  const Tensor x = with_odd_zeros(input, given);
  const PaddedConv padded(given, x.device(), types);
  const Tensor filters = padded.filters(weight);
  const Tensor product = convolve_on_tape(operand_of(x, padded), filters, padded.geometry, types.tf32);
  return with_bias(resize_rows(product, {padded.out.to, padded.out.from}, given.y_shape(), types.output), options.bias);
}

Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Conv2dOptions& options, Size2 output_padding) {
  const auto& [stride, padding, dilation, groups, bias] = options;
  require(x.rank() == 4 && weight.rank() == 4 && x.size(3) == weight.size(0) && x.size(1) * x.size(2) > 0 &&
              groups >= 1 && groups <= x.size(3),
          "conv_transpose2d: the input {} and weight {} must be [batch, height, width, in] and [in, height, width, out "
          "/ groups]",
          x.shape(), weight.shape());
  const auto length_of = [&](int axis, int64_t Size2::* side) {
    require(output_padding.*side >= 0 && output_padding.*side < stride.*side &&
                std::min(padding.*side, dilation.*side) >= 0 &&
                std::max({stride.*side, padding.*side, dilation.*side}) < 1 << 20,
            "conv_transpose2d: stride, padding and dilation must be 0 to 2^20, and output_padding below the stride");
    const int64_t length = (x.size(axis) - 1) * stride.*side - 2 * padding.*side +
                           (weight.size(axis) - 1) * dilation.*side + output_padding.*side + 1;
    require(length >= 1, "conv_transpose2d: a padding of {} leaves nothing", padding.*side);
    return length;
  };
  const Tensor shaped =
      make_unfilled({x.size(0), length_of(1, &Size2::height), length_of(2, &Size2::width), weight.size(3) * groups},
                    x.dtype(), x.device());
  const ConvGeometry given = geometry_of(shaped, weight, {stride, padding, dilation, groups});
  require(!bias.defined() || bias.shape() == Shape{given.in_channels},
          "conv_transpose2d: the bias must have shape [{}]", given.in_channels);
  if (is_graph_read()) {
    Attributes attributes = attributes_of(given, shaped);
    attributes["output_padding"] = Shape{output_padding.height, output_padding.width};
    return as_node({"conv_transpose2d", {x, weight, bias}, attributes},
                   [&] { return conv_transpose2d(x, weight, options, output_padding); });
  }
  mark_as_filter(weight);
  const OpTypes types = types_for(Op::kConv2d, {x, weight});
  if (x.numel() == 0)
    return with_bias(record_constant(name_of(Op::kConv2d), given.x_shape(), types.output, {x, weight}), bias);
  const PaddedConv padded(given, x.device(), types);
  const Tensor filters = padded.filters(weight);
  const Tensor product = recorded_pass(
      {ConvPass::kInputGradient, padded.geometry, types.input, x.device(), types.tf32}, ConvOperand::kInput,
      {Tensor(), filters, resize_rows(x, padded.out, padded.geometry.y_shape(), types.input)});
  return with_bias(resize_rows(product, {padded.in.to, padded.in.from}, given.x_shape(), types.output), bias);
}

Tensor conv1d(const Tensor& x, const Tensor& weight, const Conv1dOptions& options) {
  return along_one_row("conv1d", x, weight, options, conv2d);
}

Tensor conv_transpose1d(const Tensor& x, const Tensor& weight, const Conv1dOptions& options, int64_t output_padding) {
  return along_one_row("conv_transpose1d", x, weight, options,
                       [&](const Tensor& row, const Tensor& filters, const Conv2dOptions& own) {
                         return conv_transpose2d(row, filters, own, {0, output_padding});
                       });
}

}  // namespace mezzo
