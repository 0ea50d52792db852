#include "mezzo/framework/net/hub.h"

#include <algorithm>
#include <fstream>

#include "mezzo/framework/net/download.h"
#include "mezzo/framework/runtime/files.h"
#include "mezzo/framework/runtime/require.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

// Below the first of these variables that is set.
fs::path first_set(std::initializer_list<std::pair<const char*, fs::path>> choices) {
  for (const auto& [variable, below] : choices) {
    if (const fs::path root = environment_variable(variable); !root.empty()) return below.empty() ? root : root / below;
  }
  return {};
}

fs::path in_their_home(const fs::path& name) {
  return first_set(
      {{"HF_HOME", name}, {"XDG_CACHE_HOME", "huggingface" / name}, {"HOME", ".cache/huggingface" / name}});
}

std::string first_word_of(const fs::path& file) {
  std::string word;
  std::ifstream(file) >> word;
  return word;
}

// It goes into a URL and a path.
bool is_plain_name(std::string_view name) {
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.'; };
  return !name.empty() && name.front() != '.' && std::ranges::all_of(name, is_plain);
}

bool is_offline() {
  const std::string value = lower_case(environment_variable("HF_HUB_OFFLINE"));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

}  // namespace

HubModel::HubModel(const std::string& source, std::function<void(const std::string&)> on_notice)
    : repository_(source.substr(kHubPrefix.size())), on_notice_(std::move(on_notice)) {
  if (const size_t at = repository_.find('@'); at != std::string::npos) {
    revision_ = repository_.substr(at + 1);
    repository_.resize(at);
  }
  const size_t slash = repository_.find('/');
  require(slash != std::string::npos && is_plain_name(repository_.substr(0, slash)) &&
              is_plain_name(repository_.substr(slash + 1)) && is_plain_name(revision_),
          "'{}' is not a model on the Hub; write hf:OWNER/NAME", source);
}

fs::path HubModel::snapshot_in_their_cache() const {
  const fs::path chosen = first_set({{"HF_HUB_CACHE", ""}, {"HUGGINGFACE_HUB_CACHE", ""}});
  const fs::path model =
      (chosen.empty() ? in_their_home("hub") : chosen) / ("models--" + replaced(repository_, "/", "--"));
  const std::string commit = first_word_of(model / "refs" / revision_);
  return model / "snapshots" / (commit.empty() ? revision_ : commit);
}

std::optional<fs::path> HubModel::file(const std::string& name) const {
  const fs::path cache = cache_folder("hub");
  fs::path ours = cache / repository_ / revision_ / name;
  for (const fs::path& path : {snapshot_in_their_cache() / name, ours}) {
    if (std::error_code unreadable; fs::exists(path, unreadable)) return path;
  }
  require(!is_offline(), "hf:{}: its {} is in no cache, and HF_HUB_OFFLINE forbids a download", repository_, name);
  require(!cache.empty(), "hf:{} needs a folder to download to; set MEZZO_CACHE_DIR", repository_);

  std::string site = environment_variable("HF_ENDPOINT");
  site = site.empty() ? "https://huggingface.co" : site.substr(0, site.find_last_not_of('/') + 1);
  std::string token = environment_variable("HF_TOKEN");
  if (token.empty()) token = first_word_of(in_their_home("token"));
  try {
    download_to(ours, {fmt::format("{}/{}/resolve/{}/{}", site, repository_, revision_, name), token, "", on_notice_});
    return ours;
  } catch (const DownloadRefused& refusal) {
    require(refusal.status == 404, "{}. Check the name; a private or gated model needs a valid HF_TOKEN",
            refusal.what());
    return std::nullopt;
  }
}

}  // namespace mezzo
