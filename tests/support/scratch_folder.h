#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace mezzo {

// A fresh folder, removed at the end.
class ScratchFolder {
 public:
  ScratchFolder();
  ~ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  std::string path(std::string_view name = "") const { return (root_ / name).string(); }
  // These make any folders on the way, and return the file's path.
  std::string write(std::string_view name, std::string_view content) const;
  // A PNG or JPEG, by the name's ending, of one colour.
  std::string write_image(std::string_view name, int width, int height, uint32_t rgb) const;
  std::string read(std::string_view name) const;

 private:
  std::filesystem::path root_;
};

}  // namespace mezzo
