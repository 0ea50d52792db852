#pragma once

#include <cudnn_graph.h>

#include <memory>
#include <vector>

#include "mezzo/framework/runtime/util/shared_library.h"

namespace mezzo {

const SharedLibrary& cudnn_library();

// This thread's handle for the current GPU, set to the current stream.
cudnnHandle_t cudnn_handle();

// One object of cuDNN's graph API. It keeps alive the objects that it refers to. Failures throw MachineError.
class Descriptor {
 public:
  explicit Descriptor(cudnnBackendDescriptorType_t type);

  template <class T>
  Descriptor& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, const std::vector<T>& values) {
    return set_array(name, type, std::ssize(values), static_cast<const void*>(values.data()));
  }
  template <class T>
  Descriptor& set(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, T value) {
    return set_array(name, type, 1, static_cast<const void*>(&value));
  }
  Descriptor& set(cudnnBackendAttributeName_t name, const std::vector<Descriptor>& parts);
  Descriptor& finalize();

  template <class T>
  std::vector<T> get(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type) const {
    std::vector<T> values(get_array(name, type, 0, nullptr));
    if (!values.empty()) values.resize(get_array(name, type, std::ssize(values), values.data()));
    return values;
  }
  int64_t get_integer(cudnnBackendAttributeName_t name) const;
  // At most `limit` of them.
  std::vector<Descriptor> get_parts(cudnnBackendAttributeName_t name, cudnnBackendDescriptorType_t type,
                                    int64_t limit) const;

  // Of an execution plan.
  void execute(const Descriptor& variant_pack) const;

 private:
  Descriptor& set_array(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t count,
                        const void* values);
  int64_t get_array(cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t limit,
                    void* values) const;

  std::vector<Descriptor> parts_;
  std::shared_ptr<void> handle_;
};

}  // namespace mezzo
