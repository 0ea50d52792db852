#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>

#include "mezzo/framework/net/download.h"
#include "mezzo/framework/runtime/util/files.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/util/shared_library.h"

namespace mezzo {

void unpack(const std::filesystem::path& archive_file, const std::filesystem::path& folder) {
  static const SharedLibrary library("libarchive.so.13", "libarchive");
  const std::shared_ptr<archive> reader(MEZZO_IMPORT(library, archive_read_new)(),
                                        MEZZO_IMPORT(library, archive_read_free));
  const auto check = [&](int status) {
    if (status < 0)
      fail<MachineError>("{}: {}", archive_file.string(), MEZZO_IMPORT(library, archive_error_string)(reader.get()));
    return status;
  };
  MEZZO_IMPORT(library, archive_read_support_filter_gzip)(reader.get());
  MEZZO_IMPORT(library, archive_read_support_format_tar)(reader.get());
  check(MEZZO_IMPORT(library, archive_read_open_filename)(reader.get(), archive_file.c_str(), 1 << 20));
  for (archive_entry* entry = nullptr;
       check(MEZZO_IMPORT(library, archive_read_next_header)(reader.get(), &entry)) != ARCHIVE_EOF;) {
    if (MEZZO_IMPORT(library, archive_entry_filetype)(entry) != AE_IFREG) continue;
    const std::filesystem::path name = MEZZO_IMPORT(library, archive_entry_pathname)(entry);
    const File file(folder / name.filename(), O_WRONLY | O_CREAT | O_TRUNC);
    check(MEZZO_IMPORT(library, archive_read_data_into_fd)(reader.get(), file.descriptor()));
    file.sync();
  }
}

}  // namespace mezzo
