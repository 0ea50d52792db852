#include "mezzo/framework/net/download.h"

#include <curl/curl.h>
#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/file.h>

#include <array>
#include <chrono>
#include <thread>

#include "mezzo/framework/runtime/files.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/framework/runtime/shared_library.h"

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
  Transfer(const Download& download, const fs::path& draft)
      : download_(download), draft_(draft, O_WRONLY | O_CREAT | O_APPEND), start_(draft_.size()) {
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
    if (failure_) std::rethrow_exception(failure_);
    draft_.sync();
  }

  CURLcode result = CURLE_OK;
  long status = 0;
  int64_t received = 0;
  std::string sha256;
  std::array<char, CURL_ERROR_SIZE> cause{};

 private:
  using Clock = std::chrono::steady_clock;

  template <class Value>
  void set(CURLoption option, Value value) {
    MEZZO_IMPORT(curl_library(), curl_easy_setopt)(curl_.get(), option, value);
  }

  static size_t on_bytes(char* bytes, size_t, size_t count, Transfer* transfer) try {
    transfer->draft_.write({bytes, count});
    transfer->received += static_cast<int64_t>(count);
    transfer->report();
    return count;
  } catch (...) {
    transfer->failure_ = std::current_exception();
    return 0;
  }

  // Hugging Face states it as it redirects to a large file.
  static size_t on_header(char* bytes, size_t, size_t count, Transfer* transfer) {
    constexpr size_t kDigits = 64;
    const std::string line = lower_case({bytes, count});
    if (const size_t quote = line.find('"');
        line.starts_with("x-linked-etag:") && line.rfind('"') == quote + 1 + kDigits)
      transfer->sha256 = line.substr(quote + 1, kDigits);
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
  File draft_;
  int64_t start_;
  std::shared_ptr<CURL> curl_{MEZZO_IMPORT(curl_library(), curl_easy_init)(),
                              MEZZO_IMPORT(curl_library(), curl_easy_cleanup)};
  Clock::time_point reported_ = Clock::now();
  std::exception_ptr failure_;
};

// Empty if the draft is the file.
std::string why_wrong(const fs::path& draft, const std::string& md5, const std::string& sha256) {
  const std::string& stated = md5.empty() ? sha256 : md5;
  const char* kind = md5.empty() ? "SHA256" : "MD5";
  const std::string found = stated.empty() ? "" : digest_of(draft, kind);
  return found == stated ? "" : fmt::format("its {} checksum is {}, not the published {}", kind, found, stated);
}

}  // namespace

void download_to(const fs::path& file, const Download& download) {
  constexpr int kTriesInVain = 5;
  std::error_code found_by_open;
  fs::create_directories(file.parent_path(), found_by_open);
  const File lock(file.parent_path(), O_RDONLY);
  flock(lock.descriptor(), LOCK_EX);
  if (fs::exists(file)) return;

  const auto notice = [&](const std::string& text) {
    if (download.on_notice) download.on_notice(text);
  };
  notice(fmt::format("Downloading {} to {}", download.url, file.parent_path().string()));
  const fs::path draft = file.string() + ".part";
  uintmax_t furthest = 0;
  for (int in_vain = 0;;) {
    const bool resumes = fs::exists(draft) && !fs::is_empty(draft);
    const Transfer transfer(download, draft);
    std::string cause = transfer.cause.data();
    if (transfer.result == CURLE_RANGE_ERROR || transfer.status == 416) {
      fs::remove(draft);
      cause = "the server cannot resume";
    } else if (transfer.result == CURLE_OK) {
      cause = why_wrong(draft, download.md5, transfer.sha256);
      if (cause.empty()) return fs::rename(draft, file);
      fs::remove(draft);
      require(resumes, "{}: {}", download.url, cause);  // else the earlier part may be of another version
    } else if (transfer.status / 100 == 4 && transfer.status != 408 && transfer.status != 429) {
      if (!resumes) fs::remove(draft);
      throw DownloadRefused(escape_controls(fmt::format("{}: the server answers {}", download.url, transfer.status)),
                            transfer.status);
    }
    const uintmax_t reached = fs::exists(draft) ? fs::file_size(draft) : 0;
    in_vain = reached > furthest ? 0 : in_vain + 1;
    furthest = std::max(furthest, reached);
    require<MachineError>(in_vain < kTriesInVain, "{}: {}", download.url, cause);
    notice(fmt::format("  {}; trying again", cause));
    std::this_thread::sleep_for(std::chrono::milliseconds(100) * in_vain * in_vain * in_vain);
  }
}

}  // namespace mezzo
