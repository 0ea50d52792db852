#pragma once

#include <string>

namespace mezzo {

// A library that is opened at first use, so that Mezzo starts on machines that lack it. It is never closed.
class SharedLibrary {
 public:
  // `product` is what the error tells the user to install.
  SharedLibrary(const char* file, std::string product);

  template <class Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(address_of(name));
  }

 private:
  void* address_of(const char* name) const;

  std::string product_;
  void* handle_;
};

}  // namespace mezzo

// The function `name` of `library`, with the type that its header declares, looked up once.
#define MEZZO_IMPORT(library, name)                                      \
  ([] {                                                                  \
    static auto* const imported = (library).find<decltype(name)>(#name); \
    return imported;                                                     \
  }())
