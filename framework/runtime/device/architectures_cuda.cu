#include "mezzo/framework/runtime/device/backend.h"

namespace mezzo {

// Only nvcc knows the list.
std::vector<int> compiled_capabilities(Cuda) {
  std::vector<int> capabilities = {__CUDA_ARCH_LIST__};
  for (int& capability : capabilities) capability /= 10;
  return capabilities;
}

}  // namespace mezzo
