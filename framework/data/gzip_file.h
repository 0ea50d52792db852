#pragma once

#include <zlib.h>

#include <cstring>
#include <filesystem>
#include <memory>
#include <optional>

#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {

// Reads a file that may be gzipped. Errors are InvalidInput, and name it.
class GzipFile {
 public:
  explicit GzipFile(const std::filesystem::path& path)
      : name_(path.string()), file_(gzopen(path.c_str(), "rb"), gzclose) {
    if (!file_) fail("{}: {}", name_, std::strerror(errno));
  }

  const std::string& name() const { return name_; }

  void read_exactly(void* into, size_t bytes) {
    const size_t got = gzfread(into, 1, bytes, file_.get());
    check();
    require(got == bytes, "{}: it is cut short", name_);
  }

  // Reaching the end makes zlib compare its checksum.
  bool at_end() {
    const int next = gzgetc(file_.get());
    check();
    return next == -1 || gzungetc(next, file_.get()) == -1;
  }

 private:
  void check() {
    int status = Z_OK;
    const char* message = gzerror(file_.get(), &status);
    require(status == Z_OK, "{}", message);  // zlib names the file
  }

  std::string name_;
  std::unique_ptr<gzFile_s, decltype(&gzclose)> file_;
};

inline std::optional<std::filesystem::path> find_plain_or_gzipped(const std::filesystem::path& path) {
  for (const char* ending : {"", ".gz"}) {
    if (std::filesystem::is_regular_file(path.string() + ending)) return path.string() + ending;
  }
  return std::nullopt;
}

}  // namespace mezzo
