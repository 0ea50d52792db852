#pragma once

#include <vector>

#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {

// A folder for each of "red", "green" or "blue", with pictures of that colour in mixed sizes. Returns its path.
inline std::string write_photos(const ScratchFolder& folder, const std::string& name,
                                const std::vector<std::string>& colours, int each) {
  for (const std::string& colour : colours) {
    const int shift = colour == "red" ? 16 : colour == "green" ? 8 : 0;
    for (int i = 0; i < each; ++i)
      folder.write_image((std::filesystem::path(name) / colour / (std::to_string(i) + ".jpg")).string(), 20 + i, 30 - i,
                         (250 - 9 * i) << shift);
  }
  return folder.path(name);
}

}  // namespace mezzo
