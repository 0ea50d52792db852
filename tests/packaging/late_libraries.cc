// Has Mezzo open the libraries that it takes at first use, in a program that started with its own C++ runtime.
// usage: late_libraries FOLDER LIBRARY..., where the folder holds pictures of every format.

#include <dlfcn.h>
#include <mezzo/mezzo.h>

#include <iostream>

int main(int argc, char** argv) try {
  mezzo::ImageSet pictures{.files = mezzo::images_in(argv[1])};
  pictures.labels.resize(pictures.files.size());
  if (pictures.files.empty() || !mezzo::remove_unreadable(pictures).empty()) return 1;
  for (int i = 2; i < argc; ++i) {
    if (dlopen(argv[i], RTLD_LAZY) == nullptr) throw std::runtime_error(dlerror());
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
