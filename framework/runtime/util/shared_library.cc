#include "mezzo/framework/runtime/util/shared_library.h"

#include <dlfcn.h>

#include <utility>

#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {

SharedLibrary::SharedLibrary(const char* file, std::string product)
    : product_(std::move(product)), handle_(dlopen(file, RTLD_LAZY)) {
  if (handle_ != nullptr) return;
  const std::string cause = dlerror();
  const bool needs_runtime = cause.find("GLIBCXX_") != std::string::npos || cause.find("CXXABI_") != std::string::npos;
  fail<MachineError>("{} did not load: {}. {}", product_, cause,
                     needs_runtime
                         ? "It needs a newer C++ runtime than the program started with. Link the program with "
                           "the flags of Mezzo's pkg-config or CMake file, or preload lib/mezzo/libstdc++.so.6"
                         : "Install it, or add its folder to LD_LIBRARY_PATH");
}

void* SharedLibrary::address_of(const char* name) const {
  void* address = dlsym(handle_, name);
  require<MachineError>(address != nullptr, "the installed {} is too old: it has no {}", product_, name);
  return address;
}

}  // namespace mezzo
