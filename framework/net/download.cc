#include "mezzo/framework/net/download.h"

#include <curl/curl.h>
#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/file.h>

#include <array>
#include <chrono>
#include <fstream>
#include <sstream>
#include <thread>

#include "mezzo/framework/runtime/util/files.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/util/shared_library.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

const SharedLibrary& curl_library() {
  static const SharedLibrary library("libcurl.so.4", "libcurl");
  return library;
}

std::string digest_of(const fs::path& path, const char* kind) {
  static const SharedLibrary library("libcrypto.so.3", "OpenSSL 3");
  const std::shared_ptr<EVP_MD_CTX> context(MEZZO_IMPORT(library, EVP_MD_CTX_new)(),
                                            MEZZO_IMPORT(library, EVP_MD_CTX_free));
  MEZZO_IMPORT(library, EVP_DigestInit)(context.get(), MEZZO_IMPORT(library, EVP_get_digestbyname)(kind));
  const File file = File::to_read(path);
  std::vector<uint8_t> bytes(1 << 20);
  while (const size_t count = file.read(bytes.data(), bytes.size()))
    MEZZO_IMPORT(library, EVP_DigestUpdate)(context.get(), bytes.data(), count);
  unsigned size = 0;
  MEZZO_IMPORT(library, EVP_DigestFinal)(context.get(), bytes.data(), &size);
  return fmt::format("{:02x}", fmt::join(bytes.begin(), bytes.begin() + size, ""));
}

// One request, for what the draft lacks.
class Transfer {
 public:
  Transfer(const Download& download, const fs::path& draft, fs::path version_file)
      : download_(download),
        version_file_(std::move(version_file)),
        draft_(draft, O_WRONLY | O_CREAT | O_APPEND),
        start_(draft_.size()) {
    constexpr long kPatienceSeconds = 60;
    set(CURLOPT_URL, download.url.c_str());
    set(CURLOPT_ERRORBUFFER, cause.data());
    set(CURLOPT_USERAGENT, "mezzo");
    set(CURLOPT_FOLLOWLOCATION, 1L);
    set(CURLOPT_FAILONERROR, 1L);
    set(CURLOPT_CONNECTTIMEOUT, kPatienceSeconds);
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, kPatienceSeconds);
    set(CURLOPT_RESUME_FROM_LARGE, curl_off_t{start_});
    set(CURLOPT_WRITEDATA, this);
    set(CURLOPT_WRITEFUNCTION, &Transfer::on_bytes);
    set(CURLOPT_HEADERDATA, this);
    set(CURLOPT_HEADERFUNCTION, &Transfer::on_header);
    for (const char* variable : {"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"}) {
      if (const std::string bundle = environment_variable(variable); !bundle.empty())
        set(CURLOPT_CAINFO, bundle.c_str());
    }
    if (!download.token.empty()) {
      set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      set(CURLOPT_XOAUTH2_BEARER, download.token.c_str());
    }
    result = MEZZO_IMPORT(curl_library(), curl_easy_perform)(curl_.get());
    MEZZO_IMPORT(curl_library(), curl_easy_getinfo)(curl_.get(), CURLINFO_RESPONSE_CODE, &status);
    curl_off_t seconds = 0;
    MEZZO_IMPORT(curl_library(), curl_easy_getinfo)(curl_.get(), CURLINFO_RETRY_AFTER, &seconds);
    if (seconds > 0) seconds_to_wait = seconds;
    if (failure_) std::rethrow_exception(failure_);
    draft_.sync();
  }

  CURLcode result = CURLE_OK;
  long status = 0;
  int64_t received = 0;
  int64_t seconds_to_wait = 0;  // as the server asks
  std::string sha256;
  std::string version;  // its ETag, or else its date; empty if it has neither
  std::array<char, CURL_ERROR_SIZE> cause{};

 private:
  using Clock = std::chrono::steady_clock;

  template <class Value>
  void set(CURLoption option, Value value) {
    MEZZO_IMPORT(curl_library(), curl_easy_setopt)(curl_.get(), option, value);
  }

  static size_t on_bytes(char* bytes, size_t, size_t count, Transfer* transfer) try {
    // Before the first byte, so that a draft never lies there with another's version.
    if (transfer->start_ + transfer->received == 0) write_file(transfer->version_file_, {transfer->version});
    transfer->draft_.write({bytes, count});
    transfer->received += static_cast<int64_t>(count);
    transfer->report();
    return count;
  } catch (...) {
    transfer->failure_ = std::current_exception();
    return 0;
  }

  static size_t on_header(char* bytes, size_t, size_t count, Transfer* transfer) {
    constexpr size_t kDigits = 64;
    const std::string line = lower_case({bytes, count});
    // Hugging Face states the checksum as it redirects to a large file, and the time to wait in a header of its own.
    if (const size_t quote = line.find('"');
        line.starts_with("x-linked-etag:") && line.rfind('"') == quote + 1 + kDigits)
      transfer->sha256 = line.substr(quote + 1, kDigits);
    if (const size_t time = line.find(";t="); line.starts_with("ratelimit:") && line.find("r=0;") < time)
      transfer->seconds_to_wait = std::strtoll(&line[std::min(time, line.size() - 3) + 3], nullptr, 10);
    if (line.starts_with("http/")) transfer->version.clear();
    if (line.starts_with("etag:") || (line.starts_with("last-modified:") && transfer->version.empty()))
      transfer->version.assign(bytes, count);
    return count;
  }

  void report() {
    if (!download_.on_notice || Clock::now() < reported_ + std::chrono::seconds(2)) return;
    reported_ = Clock::now();
    curl_off_t length = -1;
    MEZZO_IMPORT(curl_library(), curl_easy_getinfo)(curl_.get(), CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &length);
    download_.on_notice(fmt::format("  {}{} MB", (start_ + received) / 1'000'000,
                                    length < 0 ? "" : fmt::format(" of {}", (start_ + length) / 1'000'000)));
  }

  const Download& download_;
  fs::path version_file_;
  File draft_;
  int64_t start_;
  std::shared_ptr<CURL> curl_{MEZZO_IMPORT(curl_library(), curl_easy_init)(),
                              MEZZO_IMPORT(curl_library(), curl_easy_cleanup)};
  Clock::time_point reported_ = Clock::now();
  std::exception_ptr failure_;
};

std::string without_password(std::string url) {
  const size_t start = url.find("://") == std::string::npos ? 0 : url.find("://") + 3;
  const size_t at = url.rfind('@');
  return at != std::string::npos && at >= start ? url.erase(start, at + 1 - start) : url;
}

// FILE.part, and beside it the version of the file that its bytes are of.
class Draft {
 public:
  explicit Draft(const fs::path& file) : path(file.string() + ".part"), version_file(file.string() + ".part.version") {}

  uintmax_t size() const { return fs::exists(path) ? fs::file_size(path) : 0; }
  void discard() const {
    for (const fs::path& each : {path, version_file}) fs::remove(each);
  }

  // Empty if it is the file.
  std::string why_wrong(const Download& download, const Transfer& transfer, bool was_resumed) const try {
    const std::string& stated = download.md5.empty() ? transfer.sha256 : download.md5;
    const char* kind = download.md5.empty() ? "SHA256" : "MD5";
    if (const std::string found = stated.empty() ? "" : digest_of(path, kind); found != stated)
      return fmt::format("its {} checksum is {}, not the published {}", kind, found, stated);
    if (was_resumed && stated.empty() && !is_of(transfer)) return "the file may have changed meanwhile";
    require(size() > 0, "it is empty");
    if (download.check) download.check(path);
    return "";
  } catch (const InvalidInput& error) {
    return "the server sent something else, perhaps a page to log in: " +
           replaced(error.what(), path.string() + ": ", "");
  }

  // With no version on either side, nothing says that it is.
  bool is_of(const Transfer& transfer) const {
    std::ostringstream stored;
    stored << std::ifstream(version_file).rdbuf();
    return !transfer.version.empty() && stored.str() == transfer.version;
  }

  fs::path path;
  fs::path version_file;
};

}  // namespace

void download_to(const fs::path& file, const Download& download) {
  constexpr int kTriesInVain = 5;
  constexpr int64_t kMaxSecondsToWait = 600;
  std::error_code found_by_open;
  fs::create_directories(file.parent_path(), found_by_open);
  const File lock(file.parent_path(), O_RDONLY);
  flock(lock.descriptor(), LOCK_EX);
  if (fs::exists(file)) return;

  const auto notice = [&](const std::string& text) {
    if (download.on_notice) download.on_notice(text);
  };
  const std::string url = without_password(download.url);
  notice(fmt::format("Downloading {} to {}", url, file.parent_path().string()));
  const Draft draft(file);
  uintmax_t furthest = 0;
  for (int in_vain = 0;;) {
    const bool resumes = draft.size() > 0;
    const Transfer transfer(download, draft.path, draft.version_file);
    std::string cause = transfer.cause.data();
    const bool is_checked = !download.md5.empty() || !transfer.sha256.empty();
    if (transfer.result == CURLE_RANGE_ERROR || transfer.status == 416) {
      draft.discard();
      cause = "the server cannot resume";
    } else if (transfer.result == CURLE_OK) {
      cause = draft.why_wrong(download, transfer, resumes);
      if (cause.empty()) fs::rename(draft.path, file);
      draft.discard();
      if (cause.empty()) return;
      require(resumes, "{}: {}", url, cause);  // else the earlier part may be of another version
    } else if (transfer.status / 100 == 4 && transfer.status != 408 && transfer.status != 429) {
      if (!resumes) draft.discard();
      throw DownloadRefused(escape_controls(fmt::format("{}: the server answers {}", url, transfer.status)),
                            transfer.status);
    } else if (resumes && transfer.received > 0 && !is_checked && !draft.is_of(transfer)) {
      draft.discard();
    }
    in_vain = draft.size() > furthest ? 0 : in_vain + 1;
    furthest = std::max(furthest, draft.size());
    const int64_t asked = transfer.status >= 400 ? transfer.seconds_to_wait : 0;
    require<Unreachable>(in_vain < kTriesInVain || transfer.status != 0, "{}: {}", url, cause);
    require<MachineError>(in_vain < kTriesInVain, "{}: {}", url, cause);
    require<MachineError>(asked <= kMaxSecondsToWait, "{}: {}; it asks to try again in {} s", url, cause, asked);
    notice(fmt::format("  {}; trying again{}", cause, asked > 0 ? fmt::format(" in {} s", asked) : ""));
    std::this_thread::sleep_for(std::chrono::seconds(asked) +
                                std::chrono::milliseconds(100) * in_vain * in_vain * in_vain);
  }
}

}  // namespace mezzo
