#include "mezzo/ops/index/index.h"

#include <cmath>

#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/runtime/device/overflow_flag.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/framework/tensor/pass.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/embedding/kernels.h"
#include "mezzo/ops/index/scattering.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {

Tensor whole_number(int64_t value, Device device) {
  Tensor out = Tensor::empty({}, DType::kInt64, device);
  run_pass(device, [&] { return RangePass<int64_t>{value, 0, AnyElements(out), 1}; });
  return out;
}

namespace {

// Reading a table by indices, and its transpose.
class Indexing {
 public:
  Indexing(std::string_view op, const Tensor& x, int axis, const Tensor& indices, Shape picked, bool is_per_element)
      : indices_(indices), whole_(x.shape()), picked_(std::move(picked)), is_per_element_(is_per_element) {
    require(!is_floating(indices.dtype()) && indices.dtype() != DType::kBool && indices.device() == x.device(),
            "{}: the indices must be integers on {}, not {} on {}", op, x.device().name(), name_of(indices.dtype()),
            indices.device().name());
    table_ = {numel_of({whole_.begin(), whole_.begin() + axis}), whole_[axis], strides_of(whole_)[axis]};
    count_ = is_per_element ? indices.size(axis) : indices.numel();
    name_work(op);
  }

  Tensor pick(const Tensor& x) const {
    Tensor out = Tensor::empty(picked_, x.dtype(), x.device());
    run_pass(x.device(), [&] { return PickPass{picking(), AnyElements(x), AnyElements(out), out.numel()}; });
    return out;
  }

  Tensor scatter_into(Tensor table, Combining combining, const Tensor& values) const {
    run_pass(table.device(), [&] {
      return ScatterPass{picking(), combining, AnyElements(values), AnyElements(table), table_.groups * table_.width};
    });
    return table;
  }

  // In FP32.
  Tensor spread(const Tensor& dy) const {
    Tensor totals = Tensor::zeros(whole_, DType::kFloat32, dy.device());
    const bool has_many_columns = table_.groups > 1 || (is_per_element_ && table_.width > 1);
    if (has_many_columns || table_.length > INT32_MAX || dy.numel() == 0 || totals.numel() == 0)
      return scatter_into(totals, Combining::kAdd, dy);
    const Tensor ids = Tensor::empty({count_}, DType::kInt32, dy.device());
    run_pass(dy.device(), [&] { return RowIdsPass{picking(), ids.data<int32_t>(), count_}; });
    dispatch(dy.device(),
             [&](auto backend) { add_by_id(backend, ids, dy, totals.alias({table_.length, table_.width})); });
    return totals;
  }

 private:
  Picking picking() const {
    return {table_,
            {table_.groups, count_, table_.width},
            is_per_element_,
            AnyElements(indices_),
            overflow_flag(indices_.device())};
  }

  Tensor indices_;
  Shape whole_;
  Shape picked_;
  bool is_per_element_;
  AxisView table_{};
  int64_t count_ = 0;
};

Tensor picked_on_tape(std::string_view op, const Tensor& x, const Tensor& indices, const Indexing& indexing) {
  return record(op, indexing.pick(x), {x, indices}, [indexing](Gradients& gradients) {
    gradients.set_linear(
        0, [=](const Tensor& dy) { return indexing.spread(dy); },
        [=](const Tensor& each) { return indexing.pick(each); });
  });
}

// The first axis, besides `axis`, along which x is longer than the indices.
std::optional<int> longer_axis(std::string_view op, const Tensor& x, int axis, const Tensor& indices) {
  std::optional<int> found;
  for (int other = x.rank() - 1; other >= 0; --other) {
    require(indices.rank() == x.rank() && (other == axis || indices.size(other) <= x.size(other)),
            "{}: indices of shape {} do not fit into {} beside axis {}", op, indices.shape(), x.shape(), axis);
    if (other != axis && indices.size(other) < x.size(other)) found = other;
  }
  return found;
}

// The row that the indices name, when x's first axes are seen as one.
Tensor flat_indices(const Tensor& x, const std::vector<Tensor>& indices) {
  require(!indices.empty() && std::ssize(indices) <= x.rank(), "{} tensors of indices do not suit shape {}",
          indices.size(), x.shape());
  if (indices.size() == 1) return indices[0];
  const auto number = [&](int64_t value) { return whole_number(value, x.device()); };
  Tensor flat = number(0);
  Tensor fits = number(1);
  for (int axis = 0; axis < std::ssize(indices); ++axis) {
    require(!is_floating(indices[axis].dtype()) && indices[axis].dtype() != DType::kBool,
            "indices must be integers, not {}", name_of(indices[axis].dtype()));
    const Tensor index = indices[axis].to(DType::kInt64);
    const Tensor length = number(x.size(axis));
    fits = logical_and(fits, logical_and(index < length, index >= -length));
    flat = flat * length + remainder(index, length);
  }
  return where(fits, flat, number(INT64_MAX));
}

Tensor with_first_axes_merged(const Tensor& x, int64_t count) {
  Shape shape(x.shape().begin() + count - 1, x.shape().end());
  shape[0] = numel_of({x.shape().begin(), x.shape().begin() + count});
  return reshape(x, shape);
}

}  // namespace

Tensor arange(double first, double end, double step, Device device, std::optional<DType> dtype) {
  const double count = std::max(std::ceil((end - first) / step), 0.0);
  require(count < 0x1p48, "arange: steps of {} do not lead from {} to {}", step, first, end);
  const auto is_whole = [](double value) { return std::trunc(value) == value && std::abs(value) < 0x1p62; };
  const bool is_exact = is_whole(first) && is_whole(step) && is_whole(end);
  name_work("arange");
  Tensor out =
      Tensor::empty({static_cast<int64_t>(count)}, dtype.value_or(is_exact ? DType::kInt64 : DType::kFloat32), device);
  if (GraphReader* reader = thread_context().graph_reader)
    reader->on_fill(static_cast<float>(first)), reader->on_fill(static_cast<float>(step));
  const auto fill_as = [&]<class T>(T) {
    run_pass(device,
             [&] { return RangePass<T>{static_cast<T>(first), static_cast<T>(step), AnyElements(out), out.numel()}; });
  };
  is_exact ? fill_as(int64_t{}) : fill_as(float{});
  return out;
}

Tensor index_select(const Tensor& x, int axis, const Tensor& indices) {
  if (is_graph_read())
    return as_node({"index_select", {x, indices}, {{"axis", int64_t{axis}}}},
                   [&] { return index_select(x, axis, indices); });
  axis = axis_of("index_select", x, axis);
  Shape shape = x.shape();
  shape.insert(shape.erase(shape.begin() + axis), indices.shape().begin(), indices.shape().end());
  return picked_on_tape("index_select", x, indices, {"index_select", x, axis, indices, shape, false});
}

Tensor gather(const Tensor& x, int axis, const Tensor& indices) {
  axis = axis_of("gather", x, axis);
  if (const std::optional<int> other = longer_axis("gather", x, axis, indices))
    return gather(slice(x, *other, 0, indices.size(*other)), axis, indices);
  if (is_graph_read())
    return as_node({"gather", {x, indices}, {{"axis", int64_t{axis}}}}, [&] { return gather(x, axis, indices); });
  return picked_on_tape("gather", x, indices, {"gather", x, axis, indices, indices.shape(), true});
}

Tensor scatter_with(Combining combining, const Tensor& x, int axis, const Tensor& indices, const Tensor& values) {
  axis = axis_of("scatter", x, axis);
  if (const std::optional<int> other = longer_axis("scatter", x, axis, indices)) {
    const int64_t length = indices.size(*other);
    return concatenate({scatter_with(combining, slice(x, *other, 0, length), axis, indices, values),
                        slice(x, *other, length, x.size(*other))},
                       *other);
  }
  if (const std::optional<int> other = longer_axis("scatter", values, -1, indices))
    return scatter_with(combining, x, axis, indices, slice(values, *other, 0, indices.size(*other)));
  if (is_graph_read())
    return as_node(
        {"scatter", {x, indices, values}, {{"axis", int64_t{axis}}, {"combining", static_cast<int64_t>(combining)}}},
        [&] { return scatter_with(combining, x, axis, indices, values); });
  require(values.device() == x.device(), "scatter: the values are on {} and the tensor on {}", values.device().name(),
          x.device().name());
  const Indexing indexing("scatter", x, axis, indices, indices.shape(), true);
  const bool is_float = is_floating(x.dtype());
  // A sum adds up in FP32, and stays so.
  const Tensor start = is_float && combining == Combining::kAdd ? converted(x, DType::kFloat32)
                                                                : converted(x, common_type(x.dtype(), values.dtype()));
  const Tensor out = indexing.scatter_into(copy_of(start), combining, values);
  return record("scatter", is_float ? OverflowCheck::kMakes : OverflowCheck::kBlind, out, {x, values, indices},
                [=](Gradients& gradients) {
                  require(combining <= Combining::kAdd, "backward: a scatter has a gradient only if it writes or adds");
                  gradients.start_recording();
                  const Tensor& dy = gradients.of_output();
                  if (gradients.wanted(1)) gradients.set(1, gather(dy, axis, indices));
                  if (gradients.wanted(0))
                    gradients.set(
                        0, combining == Combining::kAdd
                               ? dy
                               : scatter(dy, axis, indices, Tensor::zeros(indices.shape(), dy.dtype(), dy.device())));
                });
}

Tensor scatter(const Tensor& x, int axis, const Tensor& indices, const Tensor& values) {
  return scatter_with(Combining::kWrite, x, axis, indices, values);
}
Tensor scatter_add(const Tensor& x, int axis, const Tensor& indices, const Tensor& values) {
  return scatter_with(Combining::kAdd, x, axis, indices, values);
}

Tensor index_put_with(Combining combining, const Tensor& x, const std::vector<Tensor>& indices, const Tensor& values) {
  const Tensor flat = flat_indices(x, indices);
  const Tensor table = with_first_axes_merged(x, std::ssize(indices));
  Shape given = flat.shape();
  given.insert(given.end(), table.shape().begin() + 1, table.shape().end());
  Shape rows = table.shape();
  Shape column(table.rank(), 1);
  rows[0] = column[0] = flat.numel();
  return reshape(
      scatter_with(combining, table, 0, expand(reshape(flat, column), rows), reshape(expand(values, given), rows)),
      x.shape());
}

Tensor index_put(const Tensor& x, const std::vector<Tensor>& indices, const Tensor& values, bool accumulate) {
  return index_put_with(accumulate ? Combining::kAdd : Combining::kWrite, x, indices, values);
}

Tensor pick_by_indices(const Tensor& x, const std::vector<Tensor>& indices) {
  const Tensor flat = flat_indices(x, indices);
  return index_select(with_first_axes_merged(x, std::ssize(indices)), 0, flat);
}

}  // namespace mezzo
