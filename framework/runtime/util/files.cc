#include "mezzo/framework/runtime/util/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utf8proc.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail_with_errno(const std::string& name) {
  const int cause = errno;
  const std::string message = fmt::format("{}: {}", escape_controls(name), std::strerror(cause));
  for (const int of_machine : {ENOSPC, EDQUOT, EFBIG, EIO, ENOMEM, EMFILE, ENFILE}) {
    if (cause == of_machine) throw MachineError(message);
  }
  throw InvalidInput(message);
}

struct stat status_of(int descriptor) {
  struct stat status{};
  fstat(descriptor, &status);
  return status;
}

}  // namespace

File::File(const fs::path& path, int flags, const std::string& name)
    : name_(name.empty() ? path.string() : name), descriptor_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_with_errno(name_);
  // In the place of a standard stream that is closed, the file would get all that is printed.
  if (descriptor_ <= STDERR_FILENO)
    close(std::exchange(descriptor_, fcntl(descriptor_, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)));
}

File File::to_read(const fs::path& path) {
  File file(path, O_RDONLY | O_NONBLOCK);
  const mode_t mode = status_of(file.descriptor_).st_mode;
  require(S_ISREG(mode), "{}: it is {}", file.name_, S_ISDIR(mode) ? "a folder, not a file" : "not a regular file");
  return file;
}

File::File(File&& other) noexcept : name_(std::move(other.name_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
}

int64_t File::size() const { return status_of(descriptor_).st_size; }

size_t File::read(void* into, size_t bytes) const {
  size_t done = 0;
  for (ssize_t got = 1; done < bytes && got > 0; done += got) {
    got = TEMP_FAILURE_RETRY(::read(descriptor_, static_cast<char*>(into) + done, bytes - done));
    if (got < 0) fail_with_errno(name_);
  }
  return done;
}

void File::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(::write(descriptor_, bytes.data(), bytes.size()));
    if (written < 0) fail_with_errno(name_);
    bytes.remove_prefix(written);
  }
}

void File::truncate(int64_t bytes) const {
  if (ftruncate(descriptor_, bytes) != 0) fail_with_errno(name_);
}

void File::sync() const {
  // Some file systems cannot sync a folder.
  if (fsync(descriptor_) != 0 && errno != EINVAL) fail_with_errno(name_);
}

void write_file(const fs::path& path, const std::vector<std::string_view>& pieces) {
  write_file_with(path, [&](const File& file) {
    for (const std::string_view piece : pieces) file.write(piece);
  });
}

void write_file_with(const fs::path& path, const std::function<void(const File&)>& write) {
  const auto write_to = [&](const fs::path& where) {
    const File file(where, O_WRONLY | O_CREAT | O_TRUNC, path.string());
    write(file);
    file.sync();
  };
  std::error_code ignored;
  const bool exists = fs::exists(path, ignored);
  if (exists && !fs::is_regular_file(path)) return write_to(path);

  const fs::path target =
      exists && fs::is_symlink(path) ? fs::canonical(path) : fs::absolute(path);  // a link stays a link
  const fs::path draft = target.string() + ".part";
  try {
    write_to(draft);
    if (std::rename(draft.c_str(), target.c_str()) != 0) fail_with_errno(path.string());
  } catch (...) {
    fs::remove(draft, ignored);
    throw;
  }
  File(target.parent_path(), O_RDONLY).sync();
}

void make_folder(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  require(!error, "{}: the folder cannot be made: {}", path.string(), error.message());
}

std::string read_text(const fs::path& path, int64_t max_mebibytes) {
  const File file(path, O_RDONLY);
  const int64_t limit = max_mebibytes << 20;
  std::string text(file.size() > limit ? 0 : file.size() > 0 ? file.size() : limit + 1, '\0');  // a pipe has no size
  text.resize(file.read(text.data(), text.size()));
  require(std::max(std::ssize(text), file.size()) <= limit, "{}: it may be at most {} MiB", path.string(),
          max_mebibytes);
  const bool is_utf8 = utf8proc_decompose(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), nullptr, 0,
                                          UTF8PROC_STABLE) >= 0;
  require(is_utf8 && text.find('\0') == std::string::npos,
          "{}: it is not UTF-8 text; if it is UTF-16, a Windows code page or a workbook, save it as UTF-8",
          path.string());
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return replaced(replaced(std::move(text), "\r\n", "\n"), "\r", "\n");
}

fs::path cache_folder(std::string_view name) {
  for (const auto& [variable, below] :
       {std::pair{"MEZZO_CACHE_DIR", ""}, {"XDG_CACHE_HOME", "mezzo"}, {"HOME", ".cache/mezzo"}}) {
    if (const std::string root = environment_variable(variable); !root.empty()) return fs::path(root) / below / name;
  }
  return {};
}

}  // namespace mezzo
