#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

struct archive;

namespace mezzo {

// The files of a zip or of a tar, which may be gzipped. It throws InvalidInput with the cause alone.
class ArchiveReader {
 public:
  explicit ArchiveReader(const std::filesystem::path& file);

  // Its name; nothing after the last.
  std::optional<std::string> next_file();
  // Fewer only at the end of that file.
  size_t read(void* into, size_t bytes);

 private:
  int64_t checked(int64_t status) const;

  std::shared_ptr<::archive> reader_;
};

}  // namespace mezzo
