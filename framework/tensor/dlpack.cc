#include "mezzo/framework/tensor/dlpack.h"

#include <dlpack/dlpack.h>

#include <algorithm>

#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

// In the order of DType.
constexpr DLDataType kTypes[] = {{kDLFloat, 32, 1}, {kDLFloat, 16, 1}, {kDLBfloat, 16, 1}, {kDLInt, 32, 1},
                                 {kDLUInt, 8, 1},   {kDLInt, 64, 1},   {kDLBool, 8, 1}};

template <class Managed>
Managed* lend(const Tensor& tensor) {
  struct Lent {
    Tensor tensor;
    Shape shape;
    Shape strides;
    Managed managed{.dl_tensor = {.device = {kDLCPU}}};
  };
  forbid_in_capture("to_dlpack");
  finish_pending_work();
  const Device device = tensor.device();
  if (const auto keeper = tensor.impl().storage->keeper.lock()) keeper->on_lend(tensor, Loan::kShared);
  auto loan = std::make_unique<Lent>(Lent{tensor.detach(), tensor.shape(), strides_of(tensor.shape())});
  loan->managed.dl_tensor = {
      tensor.data(),      device.is_cuda() ? DLDevice{kDLCUDA, device.index()} : DLDevice{kDLCPU, 0},
      tensor.rank(),      kTypes[static_cast<int>(tensor.dtype())],
      loan->shape.data(), loan->strides.data()};
  tensor.impl().storage->allocation->shared = true;
  synchronize(device);
  loan->managed.manager_ctx = loan.get();
  loan->managed.deleter = [](Managed* self) { delete static_cast<Lent*>(self->manager_ctx); };
  return &loan.release()->managed;
}

template <class Managed>
Tensor borrow(Managed* managed) {
  const auto& [data, place, rank, type, sizes, strides, byte_offset] = managed->dl_tensor;
  const auto* known = std::ranges::find_if(kTypes, [wanted = type](DLDataType ours) {
    return ours.code == wanted.code && ours.bits == wanted.bits && wanted.lanes == 1;
  });
  require(known != std::end(kTypes),
          "from_dlpack: the tensor has {}-bit values of type code {}; convert it to fp32, fp16, bf16, int32, int64, "
          "uint8 or bool",
          type.bits, type.code);
  const bool on_gpu = place.device_type == kDLCUDA || place.device_type == kDLCUDAManaged;
  require(on_gpu || place.device_type == kDLCPU || place.device_type == kDLCUDAHost,
          "from_dlpack: the tensor is on a device of type {}, which is neither the CPU nor CUDA",
          static_cast<int>(place.device_type));
  const Shape shape(sizes, sizes + std::max(rank, 0));
  const bool has_elements = make_unfilled(shape, DType::kUInt8, {}).numel() > 0;
  const Shape expected = strides_of(shape);
  for (int axis = 0; has_elements && strides != nullptr && axis < rank; ++axis) {
    require(shape[axis] == 1 || strides[axis] == expected[axis],
            "from_dlpack: a tensor of shape {} has strides {}; make it contiguous first", shape,
            Shape(strides, strides + rank));
  }

  const auto owner = managed->deleter != nullptr ? std::make_shared<std::shared_ptr<Managed>>() : nullptr;
  Tensor tensor =
      Tensor::wrap(has_elements ? static_cast<std::byte*>(data) + byte_offset : nullptr, shape,
                   static_cast<DType>(known - kTypes), on_gpu ? Device::cuda(place.device_id) : Device::cpu(), owner);
  if (owner) owner->reset(managed, managed->deleter);
  return tensor;
}

}  // namespace

DLManagedTensor* to_dlpack(const Tensor& tensor) { return lend<DLManagedTensor>(tensor); }

DLManagedTensorVersioned* to_dlpack_versioned(const Tensor& tensor) {
  auto* managed = lend<DLManagedTensorVersioned>(tensor);
  managed->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  return managed;
}

Tensor from_dlpack(DLManagedTensor* managed) {
  require(managed != nullptr, "from_dlpack: the tensor is null");
  return borrow(managed);
}

Tensor from_dlpack(DLManagedTensorVersioned* managed) {
  require(managed != nullptr, "from_dlpack: the tensor is null");
  require(managed->version.major == DLPACK_MAJOR_VERSION, "from_dlpack: the tensor is of DLPack {}, and Mezzo reads {}",
          managed->version.major, DLPACK_MAJOR_VERSION);
  require((managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) == 0,
          "from_dlpack: the tensor is read-only, and Mezzo's can all be written; copy it first");
  return borrow(managed);
}

}  // namespace mezzo
