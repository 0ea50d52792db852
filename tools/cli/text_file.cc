#include "mezzo/tools/cli/text_file.h"
#include <cstring>
#include <fstream>

#include "mezzo/framework/runtime/require.h"

namespace mezzo {

void write_text(const std::filesystem::path& path, std::string_view text) {
  namespace fs = std::filesystem;
  std::error_code error;
  // A device, a pipe or a link is written through, not replaced.
  const fs::file_status status = fs::symlink_status(path, error);
  const bool replaces = !fs::exists(status) || fs::is_regular_file(status);
  const fs::path draft = replaces ? fs::path(path.string() + ".part") : path;
  std::ofstream file(draft, std::ios::binary);
  if (!file.is_open()) fail("{}: {}", path.string(), std::strerror(errno));
  if (!(file << text << std::flush)) {
    const std::string cause = std::strerror(errno);
    if (replaces) fs::remove(draft, error);
    fail<MachineError>("{}: {}", path.string(), cause);
  }
  if (replaces) fs::rename(draft, path);
}

}  // namespace mezzo
