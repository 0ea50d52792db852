#include "mezzo/ops/conv/cudnn/descriptor_cuda.h"
#include <map>

#include "mezzo/framework/runtime/capture/recording_lock.h"
#include "mezzo/framework/runtime/context.h"
#include "mezzo/framework/runtime/device/context_cuda.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/util/shared_library.h"
#include "mezzo/ops/conv/candidates.h"

namespace mezzo {

const SharedLibrary& cudnn_library() {
  static const SharedLibrary cudnn("libcudnn.so.9", "cuDNN 9");
  return cudnn;
}

namespace {

void check(cudnnStatus_t status, const char* function) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  require<OutOfMemory>(status != CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED, "out of GPU memory in {}",
                       function);
  fail<MachineError>("{} failed: {}", function, MEZZO_IMPORT(cudnn_library(), cudnnGetErrorString)(status));
}

#define CUDNN(function, ...) check(MEZZO_IMPORT(cudnn_library(), function)(__VA_ARGS__), #function)

}  // namespace

size_t cudnn_version() { return MEZZO_IMPORT(cudnn_library(), cudnnGetVersion)(); }

cudnnHandle_t cudnn_handle() {
  // Never destroyed: a plan can outlive the thread that built it, and a pool's thread can outlive cuDNN.
  auto& handles = thread_context().kept<std::map<int, cudnnHandle_t>>();
  cudnnHandle_t& handle = handles[cuda_context().index];
  if (handle == nullptr) {
    const auto lock = recording_lock();
    CUDNN(cudnnCreate, &handle);
  }
  CUDNN(cudnnSetStream, handle, cuda_context().stream);
  return handle;
}

Descriptor::Descriptor(cudnnBackendDescriptorType_t type) {
  cudnnBackendDescriptor_t created = nullptr;
  CUDNN(cudnnBackendCreateDescriptor, type, &created);
  handle_.reset(created, MEZZO_IMPORT(cudnn_library(), cudnnBackendDestroyDescriptor));
}

Descriptor& Descriptor::set_array(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t count,
                                  const void* values) {
  CUDNN(cudnnBackendSetAttribute, handle_.get(), name, type, count, values);
  return *this;
}

Descriptor& Descriptor::set(cudnnBackendAttributeName_t name, const std::vector<Descriptor>& parts) {
  std::vector<cudnnBackendDescriptor_t> handles;
  handles.reserve(parts.size());
  for (const Descriptor& part : parts) handles.push_back(parts_.emplace_back(part).handle_.get());
  return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, handles);
}

Descriptor& Descriptor::finalize() {
  CUDNN(cudnnBackendFinalize, handle_.get());
  return *this;
}

int64_t Descriptor::get_array(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t limit,
                              void* values) const {
  int64_t count = 0;
  CUDNN(cudnnBackendGetAttribute, handle_.get(), name, type, limit, &count, values);
  return count;
}

int64_t Descriptor::get_integer(cudnnBackendAttributeName_t name) const {
  int64_t value = 0;
  get_array(name, CUDNN_TYPE_INT64, 1, &value);
  return value;
}

std::vector<Descriptor> Descriptor::get_parts(cudnnBackendAttributeName_t name, cudnnBackendDescriptorType_t type,
                                              int64_t limit) const {
  std::vector<Descriptor> parts;
  std::vector<cudnnBackendDescriptor_t> handles;
  for (int64_t i = 0; i < limit; ++i) {
    Descriptor& part = parts.emplace_back(type);
    part.parts_.push_back(*this);
    handles.push_back(part.handle_.get());
  }
  const int64_t count = get_array(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, limit, static_cast<void*>(handles.data()));
  parts.erase(parts.begin() + std::min(count, limit), parts.end());
  return parts;
}

void Descriptor::execute(const Descriptor& variant_pack) const {
  CUDNN(cudnnBackendExecute, cudnn_handle(), handle_.get(), variant_pack.handle_.get());
}

}  // namespace mezzo
