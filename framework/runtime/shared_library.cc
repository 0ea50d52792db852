#include "mezzo/framework/runtime/shared_library.h"

#include <dlfcn.h>

#include <utility>

#include "mezzo/framework/runtime/require.h"

namespace mezzo {

SharedLibrary::SharedLibrary(const char* file, std::string product)
    : product_(std::move(product)), handle_(dlopen(file, RTLD_LAZY)) {
  if (handle_ == nullptr) {
    fail<MachineError>("{} did not load: {}. Install it, or add its folder to LD_LIBRARY_PATH", product_, dlerror());
  }
}

void* SharedLibrary::address_of(const char* name) const {
  void* address = dlsym(handle_, name);
  require<MachineError>(address != nullptr, "the installed {} is too old: it has no {}", product_, name);
  return address;
}

}  // namespace mezzo
