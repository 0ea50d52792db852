#include "mezzo/models/onnx/node.h"

#include <algorithm>

#include "mezzo/ops/conv/conv.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/index/index.h"
#include "mezzo/ops/index/rearrange.h"
#include "mezzo/ops/pool/windows.h"
#include "mezzo/ops/resample/resample.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {

namespace {

enum AutoPad : uint8_t { kAsGiven, kValid, kSameUpper, kSameLower };

AutoPad auto_pad_of(const NodeCall& call) {
  return static_cast<AutoPad>(call.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"}));
}

Shape for_each_axis(const NodeCall& call, std::string_view name, size_t count, int64_t otherwise) {
  Shape given = call.integers(name, Shape(count, otherwise));
  require(given.size() == count &&
              std::ranges::all_of(given, [&](int64_t each) { return each >= otherwise && each < 1 << 20; }),
          "its {} cannot be {}", name, given);
  return given;
}

// With the padding that is written out.
std::vector<Windows> windows_in(const NodeCall& call, const Shape& sizes) {
  const size_t count = sizes.size();
  require(count >= 1 && std::ssize(sizes) == call[0].rank() - 2, "windows of {} do not suit shape {}", sizes,
          call[0].shape());
  const Shape strides = for_each_axis(call, "strides", count, 1);
  const Shape dilations = for_each_axis(call, "dilations", count, 1);
  const Shape pads = for_each_axis(call, "pads", 2 * count, 0);
  std::vector<Windows> all;
  all.reserve(count);
  for (size_t i = 0; i < count; ++i)
    all.push_back({sizes[i], strides[i], pads[i], pads[count + i], dilations[i],
                   call.flag("ceil_mode") && auto_pad_of(call) == kAsGiven});
  return all;
}

void share_out(Windows& windows, int64_t padding, AutoPad mode) {
  const int64_t half = padding >> 1;  // which rounds down
  windows.before = mode == kSameUpper ? half : padding - half;
  windows.after = padding - windows.before;
}

std::vector<Windows> padded_windows(const NodeCall& call, const Shape& sizes) {
  std::vector<Windows> all = windows_in(call, sizes);
  for (int64_t axis = 2; Windows& windows : all) {
    const int64_t length = call[0].size(axis++);
    const int64_t reach =
        (ceil_div(length, windows.stride) - 1) * windows.stride + (windows.size - 1) * windows.dilation + 1;
    if (auto_pad_of(call) >= kSameUpper) share_out(windows, std::max<int64_t>(reach - length, 0), auto_pad_of(call));
  }
  return all;
}

// A convolution of one or two axes, as one of two.
struct PlanarConv {
  PlanarConv(const NodeCall& call, std::vector<Windows> of_axes) : rank(call[0].rank()), windows(std::move(of_axes)) {
    require(rank <= 4, "Mezzo has convolutions of one and two axes, not of {}", rank - 2);
    if (rank == 3) windows.insert(windows.begin(), {1, 1, 0, 0});
    const auto planar = [&](const OnnxValue& value) {
      return rank == 3 ? unsqueeze(value.dense(channels_last(3)), 1) : value.dense(channels_last(4));
    };
    x = planar(call[0]);
    weight = planar(call[1]);
    options = {{windows[0].stride, windows[1].stride},
               {shared_padding(0), shared_padding(1)},
               {windows[0].dilation, windows[1].dilation},
               call.integer("group", 1),
               call.has(2) && call[2].number() != 0 ? call[2].plain() : Tensor()};
  }

  // The kernels pad both ends alike.
  int64_t shared_padding(int axis) const {
    return std::max<int64_t>(std::min(windows[axis].before, windows[axis].after), 0);
  }

  // The rest, times that sign.
  Tensor with_other_padding(const Tensor& image, int64_t sign) const {
    Shape widths = {0, 0};
    for (const int axis : {1, 0})
      widths.insert(widths.end(), {sign * (windows[axis].before - shared_padding(axis)),
                                   sign * (windows[axis].after - shared_padding(axis))});
    return pad(image, widths);
  }

  OnnxValue result(const Tensor& y) const { return {rank == 3 ? squeeze(y, 1) : y, channels_last(rank)}; }

  int rank;
  std::vector<Windows> windows;
  Tensor x;
  Tensor weight;
  Conv2dOptions options;
};

Shape filter_of(const NodeCall& call) {
  return {call[1].shape().begin() + std::min(2, call[1].rank()), call[1].shape().end()};
}

OnnxValue conv_value(const NodeCall& call) {
  const PlanarConv conv(call, padded_windows(call, filter_of(call)));
  return conv.result(conv2d(conv.with_other_padding(conv.x, 1), conv.weight, conv.options));
}

// Its padding is cut off the result, and its output_padding is that much less of it at the end.
OnnxValue conv_transpose_value(const NodeCall& call) {
  std::vector<Windows> all = windows_in(call, filter_of(call));
  const Shape more = for_each_axis(call, "output_padding", all.size(), 0);
  const bool has_shape = call.node.attribute("output_shape") != nullptr;
  const Shape wanted = for_each_axis(call, "output_shape", all.size(), 1);
  Shape within_stride(all.size() + 1);
  for (size_t i = 0; i < all.size(); ++i) {
    Windows& windows = all[i];
    const int64_t length = call[0].size(static_cast<int64_t>(i) + 2);
    const int64_t whole = (length - 1) * windows.stride + (windows.size - 1) * windows.dilation + 1 + more[i];
    if (has_shape || auto_pad_of(call) >= kSameUpper)
      share_out(windows, whole - (has_shape ? wanted[i] : length * windows.stride), auto_pad_of(call));
    if (windows.before < 0) windows.after += std::exchange(windows.before, 0);
    windows.after -= more[i] - (within_stride[i + 1] = std::min(more[i], windows.stride - 1));
  }
  PlanarConv conv(call, all);
  const Tensor bias = std::exchange(conv.options.bias, {});
  const Tensor y = conv.with_other_padding(
      conv_transpose2d(conv.x, conv.weight, conv.options, {within_stride.end()[-2], within_stride.back()}), -1);
  return conv.result(bias.defined() ? y + cast(bias, y.dtype()) : y);
}

OnnxValue pool_value(const NodeCall& call, Op op) {
  const std::vector<Windows> windows =
      padded_windows(call, for_each_axis(call, "kernel_shape", std::max(call[0].rank() - 2, 0), 1));
  const AxisOrder order = channels_last(call[0].rank());
  const Tensor x = call[0].dense(order);
  if (is_floating(x.dtype())) return {pool_windows(op, x, windows, call.flag("count_include_pad")), order};
  return {pool_windows(op, x.to(DType::kFloat32), windows, call.flag("count_include_pad")).to(x.dtype()), order};
}

// Where each output lies among the inputs.
std::vector<double> places_of(const NodeCall& call, int64_t inputs, int64_t outputs, double scale) {
  enum Mode : uint8_t { kHalfPixel, kSymmetric, kPyTorch, kCorners, kAsymmetric, kTensorFlow };
  const int mode = call.opset < 11 ? kAsymmetric
                                   : call.choice("coordinate_transformation_mode",
                                                 {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel",
                                                  "align_corners", "asymmetric", "tf_half_pixel_for_nearest"});
  const auto length = static_cast<double>(inputs);
  const double exact = length * scale;
  std::vector<double> places(outputs);
  for (double i = 0; double& place : places) {
    place = mode == kAsymmetric ? i / scale
            : mode == kCorners  ? outputs > 1 ? i * (length - 1) / static_cast<double>(outputs - 1) : 0
                                : (i + 0.5) / scale - (mode == kTensorFlow ? 0 : 0.5);
    if (mode == kSymmetric) place += length / 2 * (1 - static_cast<double>(outputs) / exact);
    if (mode == kPyTorch && outputs == 1) place = 0;
    ++i;
  }
  return places;
}

Taps resizing_taps(const NodeCall& call, int64_t inputs, int64_t outputs, double scale) {
  const auto mode = static_cast<SamplingMode>(call.choice("mode", {"nearest", "linear", "cubic"}));
  std::vector<double> places = places_of(call, inputs, outputs, scale);
  const int rounding =
      call.opset < 11 ? 2 : call.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"});
  // A place that is whole must not be lost to the rounding of a quotient.
  constexpr double kSlack = 1e-9;
  for (double& place : places)
    place += mode == SamplingMode::kNearest ? std::array{0.5 - kSlack, 0.5 + kSlack, kSlack, 1 - kSlack}[rounding] : 0;
  return taps_at(places, inputs,
                 {mode, call.real("cubic_coeff_a", -0.75F), call.flag("antialias") ? std::max(1 / scale, 1.0) : 1,
                  call.flag("exclude_outside")});
}

OnnxValue resize_value(NodeCall& call) {
  const OnnxValue& x = call[0];
  const AxisOrder all = plain_order(x.rank());
  const Shape axes = call.integers("axes", {all.begin(), all.end()});
  const std::vector<float> given = call.reals_at(call.opset < 11 ? 1 : 2, "scales").value_or(std::vector<float>());
  std::vector<double> scales(given.begin(), given.end());
  Shape sizes = call.integers_at(3).value_or(Shape());
  require(sizes.size() + scales.size() == axes.size() && (sizes.empty() || scales.empty()),
          "it needs a scale or a size for each of its {} axes", axes.size());
  for (size_t i = 0; i < sizes.size(); ++i)
    scales.push_back(static_cast<double>(sizes[i]) / static_cast<double>(x.size(axes[i])));
  const int policy = call.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  if (policy > 0 && !sizes.empty())
    std::ranges::fill(scales, policy == 1 ? std::ranges::min(scales) : std::ranges::max(scales));
  Tensor y = x.dense().to(is_floating(x.dtype()) ? x.dtype() : DType::kFloat32);
  for (size_t i = axes.size(); i-- > 0;) {
    const int64_t length = x.size(axes[i]);
    const double outputs = std::floor(static_cast<double>(length) * scales[i] + (sizes.empty() ? 0 : 0.5));
    require(outputs >= 1 && outputs <= 1 << 20, "it would give an axis of {} elements", outputs);
    if (scales[i] != 1)
      y = resample_along("interpolate", y, x.stored_axis(axes[i]),
                         resizing_taps(call, length, std::llround(outputs), scales[i]));
  }
  return {is_floating(x.dtype()) ? y : round(y).to(x.dtype()), x.order()};
}

OnnxValue grid_sample_value(const NodeCall& call) {
  constexpr SamplingMode kModes[] = {SamplingMode::kLinear, SamplingMode::kCubic, SamplingMode::kNearest};
  const SamplingMode mode = kModes[call.choice("mode", {"linear", "cubic", "nearest", "bilinear", "bicubic"}) % 3];
  const AxisOrder order = channels_last(call[0].rank());
  return {grid_sample(call[0].dense(order), call[1].plain(),
                      {mode, static_cast<GridPadding>(call.choice("padding_mode", {"zeros", "border", "reflection"})),
                       call.flag("align_corners")}),
          order};
}

}  // namespace

OnnxOps image_ops() {
  using Call = const NodeCall&;
  return {
      {"Conv", {conv_value, 3}},
      {"ConvTranspose", {conv_transpose_value, 3}},
      {"MaxPool", {[](Call call) { return pool_value(call, Op::kMaxPool); }, 1}},
      {"AveragePool", {[](Call call) { return pool_value(call, Op::kAvgPool); }, 1}},
      {"Resize", {resize_value, 4}},
      {"Upsample", {resize_value, 2}},
      {"GridSample", {grid_sample_value, 2}},
  };
}

}  // namespace mezzo
