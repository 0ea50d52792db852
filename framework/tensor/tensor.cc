#include "mezzo/framework/tensor/tensor.h"

#include <algorithm>
#include <cstring>

#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/any_elements.h"
#include "mezzo/framework/tensor/kernels.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/framework/tensor/pass.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

int64_t count_elements(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) {
    require(size >= 0, "a tensor's sizes must be 0 or more, not {}", shape);
    require(size <= thread_context().most_elements / count, "a tensor of shape {} is too large", shape);
    count *= std::max<int64_t>(size, 1);
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : count;
}

// `device` is the GPU involved, if either side is on one.
void copy_bytes(Device device, void* to, const void* from, int64_t bytes) {
  if (bytes == 0) return;
  if (!if_cuda(device, [&](auto cuda) { queue_copy(cuda, to, from, bytes); })) std::memmove(to, from, bytes);
}

void fill_elements(const Tensor& tensor, float value) {
  if (GraphReader* reader = thread_context().graph_reader) reader->on_fill(value);
  if (needs_any_elements(tensor.dtype()))
    return run_pass(tensor.device(), [&] { return RangePass<float>{value, 0, AnyElements(tensor), tensor.numel()}; });
  if (tensor.numel() > 0) dispatch(tensor.device(), [&](auto backend) { fill(backend, tensor, value); });
}

// Ends what held only for the values so far.
void prepare_for_write(Storage& storage) {
  storage.by_products.clear();
  const int64_t bytes = std::exchange(storage.copy_on_write, 0);
  if (bytes == 0 || storage.allocation.use_count() == 1) return;
  const auto shared = std::exchange(storage.allocation, std::make_shared<Allocation>(storage.device, bytes));
  copy_bytes(storage.device, storage.allocation->use(), shared->use(), bytes);
}

// For a tensor that no pending work can read yet.
void upload(const Tensor& tensor, const void* host) {
  forbid_in_capture("writing host data to a tensor");
  copy_bytes(tensor.device(), own_address(tensor), host, tensor.bytes());
  wait_for_queue(tensor.device());
}

}  // namespace

void Provenance::include(StampRange ops) {
  for (StampRange& own : ranges) {
    if (own.last == 0 || phase_of(own.first) != phase_of(ops.first)) continue;
    own = {std::min(own.first, ops.first), std::max(own.last, ops.last)};
    return;
  }
  StampRange& oldest = *std::ranges::min_element(ranges, {}, &StampRange::last);
  if (oldest.last < ops.last) oldest = ops;
}

void Storage::fill() {
  finish();
  if (allocation) return;
  const OutsideGraph no_op;
  const Scoped<WorkWatcher*> unwatched(thread_context().watcher, nullptr);
  const Tensor values = parked.defined() ? moved(parked, device) : Tensor::zeros({lazy_zeros}, DType::kFloat32, device);
  allocation = values.impl().storage->allocation;
  offset = 0;
  if (const auto own = keeper.lock()) own->on_fetch();
}

void change_in_place(const Tensor& tensor, const Change& change, bool may_be_on_host) {
  finish_pending_work();
  const Context& context = thread_context();
  if (context.graph_reader != nullptr) context.graph_reader->on_write(tensor);
  Storage& storage = *tensor.impl().storage;
  storage.recomputed = storage.narrowed_from = {};
  prepare_for_write(storage);
  if (may_be_on_host && storage.parked.defined() && !storage.allocation && context.step == nullptr) {
    change(without_fetching(tensor));
  } else {
    storage.fill();
    storage.parked = {};
    storage.write_through ? storage.write_through(tensor, change) : change(tensor);
  }
  if (!context.recomputing) note_write(tensor);
  if (const auto keeper = storage.keeper.lock()) keeper->on_write(tensor);
}

void require_unchanged(const Tensor& tensor) {
  const WorkLabel& work = thread_context().work;
  const Storage& storage = *tensor.impl().storage;
  if (storage.written_at <= work.recorded_at || storage.made_at >= work.recorded_at) return;
  fail(
      "backward: {} needs a tensor of shape {} that has changed since it ran, by a write in place or an optimizer's "
      "step. Run backward before that, or give the op a clone()",
      layer_and_op(work.layer, work.op), tensor.shape());
}

void materialize(const Tensor& tensor) { own_address(tensor); }

void copy_elements(const Tensor& to, const Tensor& from) {
  if (to.numel() == 0) return;
  if (to.dtype() == from.dtype()) {
    const WorkScope scope(to.device());
    copy_bytes(to.device(), to.data(), from.data(), to.bytes());
  } else if (!is_floating(to.dtype()) || needs_any_elements(from.dtype())) {
    run_pass(to.device(), [&] { return ConvertPass{AnyElements(from), AnyElements(to), to.numel()}; });
  } else {
    dispatch(to.device(), [&](auto backend) { convert(backend, from, to); });
  }
}

void* own_address(const Tensor& tensor) {
  const TensorImpl& impl = tensor.impl();
  impl.storage->fill();
  if (impl.storage->written_at != 0) require_unchanged(tensor);
  Allocation& allocation = *impl.storage->allocation;
  void* memory = static_cast<std::byte*>(allocation.use()) + impl.storage->offset + impl.byte_offset;
  if (WorkWatcher* watcher = thread_context().watcher) watcher->touch(memory, tensor.bytes());
  if (GraphReader* reader = thread_context().graph_reader) reader->on_access(tensor);
  return memory;
}

bool is_last_handle(const Tensor& tensor) {
  const std::shared_ptr<Storage>& storage = tensor.impl().storage;
  return storage.use_count() == 1 && !storage->parked.defined() && storage->allocation.use_count() == 1 &&
         storage->allocation->serial() != 0 && !is_shared(tensor);
}

int axis_of(std::string_view op, const Tensor& x, int axis) {
  require(axis >= -x.rank() && axis < x.rank(), "{}: a tensor of shape {} has no axis {}", op, x.shape(), axis);
  return axis < 0 ? axis + x.rank() : axis;
}

Tensor make_unfilled(Shape shape, DType dtype, Device device) {
  const int64_t numel = count_elements(shape);
  auto storage = std::make_shared<Storage>();
  storage->device = device;
  return Tensor(std::make_shared<TensorImpl>(TensorImpl{std::move(storage), 0, std::move(shape), numel, dtype}));
}

Tensor lazy_zeros(Shape shape, Device device) {
  Tensor zeros = make_unfilled(std::move(shape), DType::kFloat32, device);
  zeros.impl().storage->lazy_zeros = zeros.numel();
  return zeros;
}

Tensor parked_copy(const Tensor& x, Device device) {
  const Tensor values = Tensor::empty(x.shape(), x.dtype());
  x.read_bytes(own_address(values));
  Tensor copy = make_unfilled(x.shape(), x.dtype(), device);
  copy.impl().storage->parked = values;
  return copy;
}

Tensor without_fetching(const Tensor& x) {
  const Tensor& parked = x.impl().storage->parked;
  return parked.defined() ? parked.alias(x.shape(), x.impl().byte_offset / size_of(x.dtype())) : x;
}

Tensor Tensor::empty(Shape shape, DType dtype, Device device) {
  Tensor tensor = make_unfilled(std::move(shape), dtype, device);
  tensor.impl_->storage->allocation = std::make_shared<Allocation>(device, std::max<int64_t>(tensor.bytes(), 1));
  return tensor;
}

Tensor Tensor::zeros(Shape shape, DType dtype, Device device) { return full(std::move(shape), 0, dtype, device); }

Tensor Tensor::full(Shape shape, float value, DType dtype, Device device) {
  Tensor tensor = empty(std::move(shape), dtype, device);
  fill_elements(tensor, value);
  return tensor;
}

Tensor Tensor::from_values(const std::vector<float>& values, Shape shape, DType dtype, Device device) {
  require(std::ssize(values) == count_elements(shape), "from_values: {} values do not fill shape {}", values.size(),
          shape);
  const Tensor tensor = empty(std::move(shape), DType::kFloat32, device);
  upload(tensor, values.data());
  return converted(tensor, dtype);
}

Tensor Tensor::from_integers(const std::vector<int64_t>& values, Shape shape, DType dtype, Device device) {
  require(std::ssize(values) == count_elements(shape), "from_integers: {} values do not fill shape {}", values.size(),
          shape);
  const Tensor tensor = empty(std::move(shape), DType::kInt64, device);
  upload(tensor, values.data());
  return converted(tensor, dtype);
}

Tensor Tensor::from_labels(const std::vector<int32_t>& labels, Device device) {
  Tensor tensor = empty({std::ssize(labels)}, DType::kInt32, device);
  upload(tensor, labels.data());
  return tensor;
}

Tensor Tensor::wrap(void* memory, Shape shape, DType dtype, Device device, std::shared_ptr<void> owner) {
  if (count_elements(shape) == 0) return empty(std::move(shape), dtype, device);
  const int64_t alignment = device.is_cuda() ? 16 : size_of(dtype);
  require(memory != nullptr, "wrap: the address is null");
  require(reinterpret_cast<uintptr_t>(memory) % alignment == 0, "wrap: {} on {} must lie on a multiple of {} bytes",
          name_of(dtype), device.name(), alignment);
  if_cuda(device,
          [&](auto cuda) { require(is_own_memory(cuda, memory), "wrap: the memory is not on {}", device.name()); });
  Tensor tensor = make_unfilled(std::move(shape), dtype, device);
  tensor.impl_->storage->allocation = std::make_shared<Allocation>(device, memory, std::move(owner));
  return tensor;
}

TensorImpl& Tensor::impl() const {
  require(defined(), "an undefined tensor was used");
  return *impl_;
}

const Shape& Tensor::shape() const { return impl().shape; }
int64_t Tensor::numel() const { return impl().numel; }
DType Tensor::dtype() const { return impl().dtype; }
Device Tensor::device() const { return impl().storage->device; }

int64_t Tensor::size(int axis) const {
  require(axis >= -rank() && axis < rank(), "a tensor of shape {} has no axis {}", shape(), axis);
  return shape()[axis < 0 ? axis + rank() : axis];
}

void* Tensor::address(bool may_write) const {
  if (may_write && !thread_context().in_own_kernel) {
    Storage& storage = *impl().storage;
    // Pending work can read only what has another holder, and backward changes no saved tensor in place.
    const bool has_others = impl_.use_count() > 1 || impl_->storage.use_count() > 1;
    if (storage.readers > 0 || (has_others && !thread_context().work.backward)) finish_pending_work();
    prepare_for_write(storage);
    if (!thread_context().in_kernel && storage.recomputed.defined()) storage.recomputed = {};
  }
  if (const auto keeper = thread_context().in_own_kernel ? nullptr : impl().storage->keeper.lock())
    keeper->on_lend(*this, may_write ? Loan::kToWrite : Loan::kToRead);
  return own_address(*this);
}

Tensor Tensor::alias(Shape shape, int64_t offset) const {
  const int64_t count = count_elements(shape);
  require(offset >= 0 && offset <= numel() - count, "view: shape {} at offset {} does not fit in {}", shape, offset,
          impl_->shape);
  const int64_t byte_offset = offset * size_of(dtype());
  require(byte_offset % 16 == 0, "view: offset {} does not lie on a multiple of 16 bytes", offset);
  // So a node always describes the whole of its tensor.
  if (impl_->storage->pending && shape != impl_->shape)
    count == numel() ? impl_->storage->finish_for_another_shape() : impl_->storage->finish();
  return Tensor(std::make_shared<TensorImpl>(TensorImpl{impl_->storage, impl_->byte_offset + byte_offset,
                                                        std::move(shape), count, dtype(), impl_->provenance}));
}

Tensor copy_of(const Tensor& x) {
  Tensor copy = empty_like(x);
  copy_elements(copy, x);
  copy.impl().provenance = x.impl().provenance;
  return copy;
}

Tensor lazy_copy(const Tensor& x) {
  if (x.impl().byte_offset != 0 || !x.impl().storage->keeper.expired()) return copy_of(x);
  Storage& source = *x.impl().storage;
  source.fill();
  Tensor copy = make_unfilled(x.shape(), x.dtype(), x.device());
  Storage& own = *copy.impl().storage;
  own.allocation = source.allocation;
  own.recomputed = source.recomputed;
  own.copy_on_write = x.bytes();
  return copy;
}

Tensor moved(const Tensor& x, Device device) {
  if (device == x.device()) return x.detach();
  Tensor copy = Tensor::empty(x.shape(), x.dtype(), device);
  if (device.is_cuda()) {
    const void* source = own_address(x);
    wait_for_queue(x.device());
    upload(copy, source);
  } else {
    x.read_bytes(copy.data());
  }
  return copy;
}

Tensor converted(const Tensor& x, DType dtype) {
  if (dtype == x.dtype()) return x.detach();
  Tensor copy = Tensor::empty(x.shape(), dtype, x.device());
  copy_elements(copy, x);
  return copy;
}

void Tensor::read_bytes(void* host) const {
  forbid_in_capture("reading a tensor on the host");
  if (impl().storage->parked.defined()) {
    if (GraphReader* reader = thread_context().graph_reader) reader->on_access(*this);
    return without_fetching(*this).read_bytes(host);
  }
  const void* source = own_address(*this);
  // A copy that waited in the queue would hold up those of other streams, such as the loader's.
  wait_for_queue(device());
  copy_bytes(device(), host, source, bytes());
  wait_for_queue(device());
}

std::vector<float> Tensor::values() const {
  std::vector<float> result(numel());
  converted(*this, DType::kFloat32).read_bytes(result.data());
  return result;
}

std::vector<int64_t> Tensor::integers() const {
  std::vector<int64_t> result(numel());
  converted(*this, DType::kInt64).read_bytes(result.data());
  return result;
}

float Tensor::item() const {
  require(numel() == 1, "item: the tensor has shape {}, not one element", shape());
  return values()[0];
}

void Tensor::fill(float value) const {
  change_in_place(*this, [&](const Tensor& target) { fill_elements(target, value); }, true);
}

void Tensor::copy_from(const Tensor& source) const {
  require(source.shape() == shape(), "copy_from: shape {} does not match {}", source.shape(), shape());
  change_in_place(
      *this, [&](const Tensor& target) { copy_elements(target, moved(source, target.device())); },
      !source.device().is_cuda());
  impl_->provenance.unchecked = source.impl_->provenance.unchecked;
}

void Tensor::write_bytes(const void* host) const {
  change_in_place(*this, [&](const Tensor& target) { upload(target, host); }, true);
}

}  // namespace mezzo
