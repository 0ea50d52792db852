#include "mezzo/framework/data/download.h"

#include <archive.h>
#include <archive_entry.h>
#include <curl/curl.h>
#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/file.h>

#include <array>
#include <cstdlib>
#include <memory>

#include "mezzo/framework/runtime/files.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/framework/runtime/shared_library.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

std::string download(const std::string& url) {
  static const SharedLibrary library("libcurl.so.4", "libcurl");
  constexpr size_t kMaxBytes = size_t{1} << 29;
  constexpr long kPatienceSeconds = 60;
  const std::shared_ptr<CURL> curl(MEZZO_IMPORT(library, curl_easy_init)(), MEZZO_IMPORT(library, curl_easy_cleanup));
  const auto set = [&](CURLoption option, auto value) {
    MEZZO_IMPORT(library, curl_easy_setopt)(curl.get(), option, value);
  };
  std::string content;
  std::array<char, CURL_ERROR_SIZE> cause{};
  set(CURLOPT_URL, url.c_str());
  set(CURLOPT_ERRORBUFFER, cause.data());
  set(CURLOPT_FOLLOWLOCATION, 1L);
  set(CURLOPT_FAILONERROR, 1L);
  set(CURLOPT_CONNECTTIMEOUT, kPatienceSeconds);
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_LOW_SPEED_TIME, kPatienceSeconds);
  set(CURLOPT_WRITEDATA, &content);
  set(
      CURLOPT_WRITEFUNCTION, +[](char* bytes, size_t, size_t count, std::string* into) -> size_t {
        return into->append(bytes, count).size() <= kMaxBytes ? count : 0;
      });
  const CURLcode status = MEZZO_IMPORT(library, curl_easy_perform)(curl.get());
  require<MachineError>(status == CURLE_OK, "{}: {}", url, cause.data());
  return content;
}

std::string md5_of(std::string_view content) {
  static const SharedLibrary library("libcrypto.so.3", "OpenSSL 3");
  std::array<uint8_t, 16> digest{};
  MEZZO_IMPORT(library, EVP_Digest)(content.data(), content.size(), digest.data(), nullptr,
                                    MEZZO_IMPORT(library, EVP_md5)(), nullptr);
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

// Every file goes straight into the folder, whatever its path in the archive.
void unpack(std::string_view content, const fs::path& folder) {
  static const SharedLibrary library("libarchive.so.13", "libarchive");
  const std::shared_ptr<archive> reader(MEZZO_IMPORT(library, archive_read_new)(),
                                        MEZZO_IMPORT(library, archive_read_free));
  const auto check = [&](la_ssize_t status) {
    if (status < 0) fail("{}: {}", folder.string(), MEZZO_IMPORT(library, archive_error_string)(reader.get()));
    return status;
  };
  MEZZO_IMPORT(library, archive_read_support_filter_gzip)(reader.get());
  MEZZO_IMPORT(library, archive_read_support_format_tar)(reader.get());
  check(MEZZO_IMPORT(library, archive_read_open_memory)(reader.get(), content.data(), content.size()));
  for (archive_entry* entry = nullptr;
       check(MEZZO_IMPORT(library, archive_read_next_header)(reader.get(), &entry)) != ARCHIVE_EOF;) {
    if (MEZZO_IMPORT(library, archive_entry_filetype)(entry) != AE_IFREG) continue;
    std::string bytes(MEZZO_IMPORT(library, archive_entry_size)(entry), '\0');
    check(MEZZO_IMPORT(library, archive_read_data)(reader.get(), bytes.data(), bytes.size()));
    write_file(folder / fs::path(MEZZO_IMPORT(library, archive_entry_pathname)(entry)).filename(), {bytes});
  }
}

}  // namespace

fs::path fetch(const RemoteSet& set, const DatasetOptions& options) {
  const fs::path cache = cache_folder("data");
  require(!cache.empty(), "{} needs a folder to download to; set MEZZO_CACHE_DIR", set.name);
  fs::path folder = cache / set.name;
  if (fs::exists(folder)) return folder;

  // Of several runs that start together, one downloads and the rest wait.
  fs::create_directories(cache);
  const File lock(cache, O_RDONLY);
  flock(lock.descriptor(), LOCK_EX);
  if (fs::exists(folder)) return folder;

  const fs::path draft = cache / (set.name + ".part");
  fs::create_directories(draft);
  const char* mirror = std::getenv("MEZZO_DATA_MIRROR");
  const std::string site = mirror != nullptr && *mirror != '\0' ? (fs::path(mirror) / set.name).string() : set.site;
  for (const auto& [file, md5] : set.parts) {
    const std::string url = fmt::format("{}/{}", site, file);
    options.notice(fmt::format("Downloading {} to {}", url, folder.string()));
    const std::string content = download(url);
    const std::string found = md5_of(content);
    require(found == md5, "{}: its MD5 checksum is {}, not the published {}", url, found, md5);
    file.ends_with(".tar.gz") ? unpack(content, draft) : write_file(draft / file, {content});
  }
  fs::rename(draft, folder);
  return folder;
}

}  // namespace mezzo
