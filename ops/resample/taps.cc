#include "mezzo/ops/resample/taps.h"

#include <algorithm>
#include <bit>
#include <map>

#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/framework/tensor/pass.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/reduce/reduce.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {

namespace {

// In compressed rows, on a device.
struct StoredTaps {
  StoredTaps(const Taps& rows, int64_t of_inputs, Device device) : inputs(of_inputs) {
    std::vector<int64_t> offsets = {0};
    std::vector<Tap> all;
    for (const std::vector<Tap>& row : rows) {
      all.insert(all.end(), row.begin(), row.end());
      offsets.push_back(std::ssize(all));
    }
    starts = Tensor::from_integers(offsets, {std::ssize(offsets)}, DType::kInt64, device);
    taps = moved(Tensor::wrap(all.data(), {std::ssize(all), sizeof(Tap)}, DType::kUInt8), device).clone();
  }

  Tensor apply(const Tensor& x, int axis) const {
    Shape shape = x.shape();
    shape[axis] = starts.numel() - 1;
    Tensor out = Tensor::empty(shape, x.dtype(), x.device());
    run_pass(x.device(), [&] {
      return ResamplePass{inputs,           shape[axis],    strides_of(shape)[axis], starts.data<int64_t>(),
                          taps.data<Tap>(), AnyElements(x), AnyElements(out),        out.numel()};
    });
    return out;
  }

  int64_t inputs;
  Tensor starts;
  Tensor taps;
};

// A step that is being recorded cannot upload them, so they stay from its first call.
struct KnownTaps : std::map<std::tuple<std::string, int64_t, Taps>, std::pair<StoredTaps, StoredTaps>> {};

std::pair<StoredTaps, StoredTaps> stored_with_transpose(const Taps& taps, int64_t inputs, Device device) {
  constexpr size_t kMostKept = 1024;
  auto& known = thread_context().kept<KnownTaps>();
  const std::tuple key(device.name(), inputs, taps);
  if (const auto found = known.find(key); found != known.end()) return found->second;
  if (known.size() >= kMostKept) known.clear(), outdate_captured_steps();
  Taps transposed(inputs);
  for (int64_t output = 0; output < std::ssize(taps); ++output) {
    for (const auto& [input, weight] : taps[output]) transposed.at(input).push_back({output, weight});
  }
  return known.try_emplace(key, StoredTaps(taps, inputs, device), StoredTaps(transposed, std::ssize(taps), device))
      .first->second;
}

Tensor repeated_along(const Tensor& x, int axis, int64_t repeats) {
  Shape spread = x.shape();
  spread.insert(spread.begin() + axis + 1, 1);
  const Tensor once = reshape(x, spread);
  spread[axis + 1] = repeats;
  Shape longer = x.shape();
  longer[axis] *= repeats;
  return reshape(expand(once, spread), longer);
}

// The positions of each window, padding included. A last window may reach beyond that, and is cut.
std::vector<Shape> positions_in(const Windows& windows, int64_t length) {
  std::vector<Shape> all(windows.count(length));
  for (int64_t window = 0; window < std::ssize(all); ++window) {
    for (int64_t tap = 0; tap < windows.size; ++tap) {
      const int64_t position = window * windows.stride - windows.before + tap * windows.dilation;
      if (position < length + windows.after) all[window].push_back(position);
    }
  }
  return all;
}

}  // namespace

Tensor resample_along(std::string_view op, const Tensor& x, int axis, const Taps& taps) {
  // Where each input only repeats, it is a view, which fuses.
  const int64_t repeats = std::ssize(taps) / std::max<int64_t>(x.size(axis), 1);
  bool is_view = repeats > 0 && std::ssize(taps) == repeats * x.size(axis);
  for (int64_t i = 0; is_view && i < std::ssize(taps); ++i) is_view = taps[i] == std::vector<Tap>{{i / repeats, 1}};
  if (is_view) return repeats == 1 ? x : repeated_along(x, axis, repeats);
  if (is_graph_read()) {
    Shape flat;  // output, input and the weight's bits
    for (int64_t output = 0; output < std::ssize(taps); ++output) {
      for (const auto& [input, weight] : taps[output])
        flat.insert(flat.end(), {output, input, std::bit_cast<int32_t>(weight)});
    }
    return as_node({"resample", {x}, {{"axis", int64_t{axis}}, {"taps", flat}}},
                   [&] { return resample_along(op, x, axis, taps); });
  }
  require(is_floating(x.dtype()), "{}: takes floating-point tensors, not {}", op, name_of(x.dtype()));
  name_work(op);
  const auto both = stored_with_transpose(taps, x.size(axis), x.device());
  return record(op, OverflowCheck::kMakes, both.first.apply(x, axis), {x}, [both, axis](Gradients& gradients) {
    gradients.set_linear(
        0, [=](const Tensor& dy) { return both.second.apply(dy, axis); },
        [=](const Tensor& each) { return both.first.apply(each, axis); });
  });
}

double Filter::weight(double distance) const {
  const double d = std::abs(distance) / stretch;
  const double a = cubic_coefficient;
  if (kernel == SamplingMode::kLinear) return std::max(1 - d, 0.0);
  return d <= 1 ? ((a + 2) * d - (a + 3)) * d * d + 1 : d < 2 ? a * (((d - 5) * d + 8) * d - 4) : 0;
}

Taps taps_at(const std::vector<double>& places, int64_t length, const Filter& filter) {
  const double reach = (filter.kernel == SamplingMode::kCubic ? 2 : 1) * filter.stretch;
  Taps taps;
  for (const double place : places) {
    require(length > 0 && std::abs(place) < 0x1p40 && reach <= 4 * static_cast<double>(length),
            "an axis of {} elements has no place {} to sample", length, place);
    const auto inside = [&](int64_t input) { return std::clamp<int64_t>(input, 0, length - 1); };
    std::vector<Tap>& row = taps.emplace_back();
    if (filter.kernel == SamplingMode::kNearest) row = {{inside(std::llround(std::floor(place))), 1}};
    if (filter.kernel == SamplingMode::kNearest) continue;
    double total = 0;
    for (int64_t input = std::llround(std::ceil(place - reach)); static_cast<double>(input) < place + reach; ++input) {
      const double weight = filter.weight(place - static_cast<double>(input));
      if (weight == 0 || (filter.excludes_outside && inside(input) != input)) continue;
      row.push_back({inside(input), static_cast<float>(weight)});
      total += weight;
    }
    for (Tap& tap : row) tap.weight = static_cast<float>(tap.weight / total);
  }
  return taps;
}

int64_t Windows::count(int64_t length) const {
  constexpr int64_t kLimit = 1 << 28;
  const bool is_sound = std::min({size, stride, dilation, before + 1, after + 1}) >= 1 &&
                        std::max({size, stride, dilation, before, after}) < kLimit;
  const int64_t room =
      is_sound ? length + before + after - (size - 1) * dilation - 1 + (ceil_mode ? stride - 1 : 0) : -1;
  require(room >= 0 && room / stride * size < kLimit,
          "windows of {} with stride {}, dilation {} and padding {} and {} do not fit an axis of {}", size, stride,
          dilation, before, after, length);
  // A window may not begin in the padding after the end.
  return room / stride + (ceil_mode && room / stride * stride >= length + before ? 0 : 1);
}

Tensor mean_of_windows(const Tensor& x, int axis, const Windows& windows, bool counts_padding) {
  Taps taps;
  for (Shape& positions : positions_in(windows, x.size(axis))) {
    const size_t padded = positions.size();
    std::erase_if(positions, [&](int64_t position) { return position < 0 || position >= x.size(axis); });
    std::vector<Tap>& row = taps.emplace_back();
    for (const int64_t position : positions)
      row.push_back({position, 1 / static_cast<float>(counts_padding ? padded : positions.size())});
  }
  return resample_along("mean_of_windows", x, axis, taps);
}

Tensor max_of_positions(const Tensor& x, int axis, std::vector<Shape> rows) {
  const int64_t size = std::ssize(std::ranges::max(rows, {}, &Shape::size));
  Taps taps;
  for (Shape& positions : rows) {
    std::erase_if(positions, [&](int64_t position) { return position < 0 || position >= x.size(axis); });
    require(!positions.empty(), "max_pool: a window holds nothing but padding");
    positions.resize(size, positions.back());
    for (const int64_t position : positions) taps.push_back({{position, 1}});
  }
  Shape shape = x.shape();
  shape[axis] = size;
  shape.insert(shape.begin() + axis, std::ssize(rows));
  return max_along(reshape(resample_along("max_of_windows", x, axis, taps), shape), axis + 1);
}

Tensor max_of_windows(const Tensor& x, int axis, const Windows& windows) {
  return max_of_positions(x, axis, positions_in(windows, x.size(axis)));
}

}  // namespace mezzo
