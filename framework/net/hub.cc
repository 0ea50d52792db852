#include "mezzo/framework/net/hub.h"

#include <algorithm>
#include <cstring>
#include <fstream>
#include <sstream>

#include "mezzo/framework/net/download.h"
#include "mezzo/framework/runtime/util/files.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

// Below the first of these variables that is set.
fs::path first_set(std::initializer_list<std::pair<const char*, fs::path>> choices) {
  for (const auto& [variable, below] : choices) {
    std::string root = environment_variable(variable);
    if (root.starts_with("~/")) root.replace(0, 1, environment_variable("HOME"));
    if (!root.empty()) return below.empty() ? fs::path(root) : root / below;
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
bool is_plain_path(const std::string& path) {
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) != 0 || std::strchr("-_./", c) != nullptr; };
  const std::string bounded = "/" + path + "/";
  return std::ranges::all_of(path, is_plain) && bounded.find("/.") == std::string::npos &&
         bounded.find("//") == std::string::npos;
}

bool is_on(const char* variable) {
  const std::string value = lower_case(environment_variable(variable));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

// Null if downloads are allowed.
const char* offline_variable() {
  const char* variable = environment_variable("HF_HUB_OFFLINE").empty() ? "TRANSFORMERS_OFFLINE" : "HF_HUB_OFFLINE";
  return is_on(variable) ? variable : nullptr;
}

std::string token() {
  if (is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return "";
  std::string word;
  for (const char* variable : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    if (std::istringstream(environment_variable(variable)) >> word) return word;
  }
  const fs::path chosen = first_set({{"HF_TOKEN_PATH", ""}});
  return first_word_of(chosen.empty() ? in_their_home("token") : chosen);
}

}  // namespace

HubModel::HubModel(const std::string& source, std::function<void(const std::string&)> on_notice)
    : repository_(source.substr(kHubPrefix.size())), on_notice_(std::move(on_notice)) {
  if (const size_t at = repository_.find('@'); at != std::string::npos) {
    revision_ = replaced(repository_.substr(at + 1), "%2F", "/");
    repository_.resize(at);
  }
  require(std::ranges::count(repository_, '/') == 1 && is_plain_path(repository_) && is_plain_path(revision_),
          "'{}' is not a model on the Hub; write hf:OWNER/NAME", source);
}

fs::path HubModel::in_their_cache(const char* kind, const std::string& name) const {
  const fs::path chosen = first_set({{"HF_HUB_CACHE", ""}, {"HUGGINGFACE_HUB_CACHE", ""}});
  const fs::path model =
      (chosen.empty() ? in_their_home("hub") : chosen) / ("models--" + replaced(repository_, "/", "--"));
  const std::string commit = first_word_of(model / "refs" / revision_);
  return model / kind / (commit.empty() ? revision_ : commit) / name;
}

fs::path HubModel::in_our_cache(const std::string& name) const {
  return cache_folder("hub") / repository_ / replaced(revision_, "/", "%2F") / name;
}

std::optional<fs::path> HubModel::cached(const std::string& name, const Check& check) const {
  require(is_plain_path(name), "hf:{}: {:?} is no name for a file", repository_, name);
  std::error_code unreadable;
  if (fs::path theirs = in_their_cache("snapshots", name); fs::exists(theirs, unreadable)) return theirs;
  fs::path ours = in_our_cache(name);
  if (!fs::exists(ours, unreadable)) return std::nullopt;
  try {
    if (check) check(ours);
    return ours;
  } catch (const InvalidInput&) {
    fs::remove(ours, unreadable);
    return std::nullopt;
  }
}

std::optional<fs::path> HubModel::file(const std::string& name, const Check& check) {
  if (std::optional<fs::path> found = cached(name, check)) return found;
  fs::path ours = in_our_cache(name);
  const fs::path absence = in_our_cache(".no_exist") / name;
  std::error_code harmless;
  if (offline_variable() != nullptr || unreachable_ || fs::exists(absence, harmless) ||
      fs::exists(in_their_cache(".no_exist", name), harmless))
    return std::nullopt;
  require(!cache_folder("hub").empty(), "hf:{} needs a folder to download to; set MEZZO_CACHE_DIR", repository_);

  std::string site = environment_variable("HF_ENDPOINT");
  site = site.empty() ? "https://huggingface.co" : site.substr(0, site.find_last_not_of('/') + 1);
  const std::string url = fmt::format("{}/{}/resolve/{}/{}", site, repository_, replaced(revision_, "/", "%2F"), name);
  try {
    download_to(ours, {url, token(), "", on_notice_, check});
    return ours;
  } catch (const DownloadRefused& refusal) {
    require(refusal.status == 404, "{}. Check the name; a private or gated model needs a valid HF_TOKEN",
            refusal.what());
    // Only of a model whose weights are here: one that is not there at all may yet be uploaded.
    const auto holds_weights = [](const fs::path& each) { return each.extension() == ".safetensors"; };
    if (std::ranges::any_of(fs::directory_iterator(in_our_cache(""), harmless), holds_weights))
      fs::create_directories(absence, harmless);
  } catch (const Unreachable&) {
    unreachable_ = std::current_exception();
  }
  return std::nullopt;
}

void HubModel::require_online(const std::string& name) const {
  if (unreachable_) std::rethrow_exception(unreachable_);
  if (const char* variable = offline_variable())
    fail("hf:{}: its {} is in no cache, and {} forbids a download", repository_, name, variable);
}

}  // namespace mezzo
