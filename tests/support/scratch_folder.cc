#include "mezzo/tests/support/scratch_folder.h"
#include <gtest/gtest.h>
#include <png.h>

#include <fstream>
#include <sstream>

#include "mezzo/tests/support/pictures.h"

namespace mezzo {

ScratchFolder::ScratchFolder() {
  std::string pattern = testing::TempDir() + "mezzo-XXXXXX";
  root_ = mkdtemp(pattern.data());
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(root_, ignored);
}

std::string ScratchFolder::write(std::string_view name, std::string_view content) const {
  std::filesystem::create_directories((root_ / name).parent_path());
  std::ofstream(path(name), std::ios::binary) << content;
  return path(name);
}

std::string ScratchFolder::write_image(std::string_view name, int width, int height, uint32_t rgb) const {
  std::vector<uint8_t> pixels(size_t{3} * width * height);
  for (size_t i = 0; i < pixels.size(); ++i) pixels[i] = rgb >> (16 - i % 3 * 8);
  if (name.ends_with("png")) {
    png_image png{.version = PNG_IMAGE_VERSION,
                  .width = static_cast<uint32_t>(width),
                  .height = static_cast<uint32_t>(height),
                  .format = PNG_FORMAT_RGB};
    EXPECT_NE(png_image_write_to_file(&png, write(name, "").c_str(), 0, pixels.data(), 0, nullptr), 0);
    return path(name);
  }
  return write(name, encode_jpeg({height, width, 3, pixels}));
}

std::string ScratchFolder::read(std::string_view name) const {
  std::ostringstream content;
  content << std::ifstream(path(name), std::ios::binary).rdbuf();
  return content.str();
}

}  // namespace mezzo
