#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace mezzo {

// An open file. Errors name it: one that cannot be opened or read is InvalidInput, and a full disk MachineError.
class File {
 public:
  // `flags` are open(2)'s. Errors call it `name`, if one is given.
  File(const std::filesystem::path& path, int flags, const std::string& name = "");
  // A regular file; a pipe would block.
  static File to_read(const std::filesystem::path& path);
  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  int descriptor() const { return descriptor_; }
  int64_t size() const;
  // Fewer only at the end of the file.
  size_t read(void* into, size_t bytes) const;
  void write(std::string_view bytes) const;
  void truncate(int64_t bytes) const;
  // Returns once what was written is on the disk.
  void sync() const;

 private:
  std::string name_;
  int descriptor_;
};

// Replaces the file whole or not at all, even across a power cut. A device or a pipe is written through.
void write_file(const std::filesystem::path& path, const std::vector<std::string_view>& pieces);
void write_file_with(const std::filesystem::path& path, const std::function<void(const File&)>& write);

// With its parents, unless it is there.
void make_folder(const std::filesystem::path& path);

// UTF-8, without a byte-order mark, and with every line ending in a line feed.
std::string read_text(const std::filesystem::path& path, int64_t max_mebibytes);

// A folder in $MEZZO_CACHE_DIR, or else in the user's cache. Empty if there is neither.
std::filesystem::path cache_folder(std::string_view name);

}  // namespace mezzo
