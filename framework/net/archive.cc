#include "mezzo/framework/net/archive.h"

#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>

#include "mezzo/framework/net/download.h"
#include "mezzo/framework/runtime/util/files.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/util/shared_library.h"

namespace mezzo {

namespace {

const SharedLibrary& libarchive() {
  static const SharedLibrary library("libarchive.so.13", "libarchive");
  return library;
}

}  // namespace

ArchiveReader::ArchiveReader(const std::filesystem::path& file)
    : reader_(MEZZO_IMPORT(libarchive(), archive_read_new)(), MEZZO_IMPORT(libarchive(), archive_read_free)) {
  MEZZO_IMPORT(libarchive(), archive_read_support_filter_gzip)(reader_.get());
  MEZZO_IMPORT(libarchive(), archive_read_support_format_tar)(reader_.get());
  MEZZO_IMPORT(libarchive(), archive_read_support_format_zip)(reader_.get());
  checked(MEZZO_IMPORT(libarchive(), archive_read_open_filename)(reader_.get(), file.c_str(), 1 << 20));
}

int64_t ArchiveReader::checked(int64_t status) const {
  if (status >= 0) return status;
  const char* cause = MEZZO_IMPORT(libarchive(), archive_error_string)(reader_.get());
  fail("{}", cause != nullptr ? cause : "it is damaged");
}

std::optional<std::string> ArchiveReader::next_file() {
  for (archive_entry* entry = nullptr;
       checked(MEZZO_IMPORT(libarchive(), archive_read_next_header)(reader_.get(), &entry)) != ARCHIVE_EOF;) {
    const char* name = MEZZO_IMPORT(libarchive(), archive_entry_pathname)(entry);
    if (name != nullptr && MEZZO_IMPORT(libarchive(), archive_entry_filetype)(entry) == AE_IFREG) return name;
  }
  return std::nullopt;
}

size_t ArchiveReader::read(void* into, size_t bytes) {
  return checked(MEZZO_IMPORT(libarchive(), archive_read_data)(reader_.get(), into, bytes));
}

void unpack(const std::filesystem::path& archive_file, const std::filesystem::path& folder) try {
  ArchiveReader reader(archive_file);
  std::string piece(1 << 20, 0);
  while (const std::optional<std::string> name = reader.next_file()) {
    const File file(folder / std::filesystem::path(*name).filename(), O_WRONLY | O_CREAT | O_TRUNC);
    while (const size_t bytes = reader.read(piece.data(), piece.size())) file.write({piece.data(), bytes});
    file.sync();
  }
} catch (const InvalidInput& error) {
  fail<MachineError>("{}: {}", archive_file.string(), error.what());
}

}  // namespace mezzo
