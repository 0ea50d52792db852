#include "mezzo/framework/module/parameter_store.h"

#include <algorithm>

#include "mezzo/framework/autograd/node.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

// 128 bytes of halves: cuDNN's and cuBLAS's fastest kernels like whole cache lines.
constexpr int64_t kSliceAlignment = 64;

Tensor flat_zeros(const std::vector<NamedTensor>& entries, Device device) {
  int64_t size = 0;
  for (const NamedTensor& entry : entries) size += round_up(entry.tensor.numel(), kSliceAlignment);
  return Tensor::zeros({std::max(size, kSliceAlignment)}, DType::kFloat32, device);
}

void move_into(const std::vector<NamedTensor>& entries, const Tensor& flat, const Tensor& mirrors,
               const Tensor& gradients) {
  int64_t offset = 0;
  for (const auto& [name, tensor] : entries) {
    const auto slice = [&](const Tensor& of) { return of.defined() ? of.view(tensor.shape(), offset) : Tensor(); };
    const Tensor moved = slice(flat);
    moved.impl().mirror = slice(mirrors);
    moved.copy_from(tensor);
    if (gradients.defined()) {
      moved.impl().node = std::make_shared<Node>(moved, name);
      moved.impl().node->total = slice(gradients);
    }
    tensor.impl() = moved.impl();
    offset += round_up(tensor.numel(), kSliceAlignment);
  }
}

}  // namespace

ParameterStore::ParameterStore(const std::vector<NamedTensor>& parameters, const std::vector<NamedTensor>& buffers,
                               Device device, DType low_type)
    : masters(flat_zeros(parameters, device)),
      low_copies(is_half(low_type) ? masters.to(low_type) : Tensor()),
      gradients(masters.clone()),
      statistics(flat_zeros(buffers, device)),
      staged_statistics(statistics.clone()) {
  move_into(parameters, masters, low_copies, gradients);
  move_into(buffers, statistics, staged_statistics, {});
}

}  // namespace mezzo
