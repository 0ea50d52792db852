#include "mezzo/models/weight_files.h"

#include <algorithm>

#include "mezzo/framework/runtime/util/files.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWeightsFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

std::vector<fs::path> files_ending_in(const fs::path& folder, std::initializer_list<std::string_view> endings) {
  std::vector<fs::path> found;
  std::error_code unreadable;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, unreadable)) {
    if (std::ranges::count(endings, entry.path().extension().native()) > 0) found.push_back(entry.path());
  }
  std::ranges::sort(found);
  return found;
}

// A proxy may answer in JSON too.
void check_object(const fs::path& file) {
  const auto json = nlohmann::json::parse(read_text(file, 32), nullptr, false);
  require(json.is_object(), "{}: it is not a JSON object", file.string());
  require(json.size() > 4 || !(json.contains("error") || json.contains("message") || json.contains("detail")),
          "{}: it is an error message", file.string());
}

}  // namespace

WeightFiles::WeightFiles(std::string source, const std::function<void(const std::string&)>& on_notice)
    : source_(std::move(source)) {
  if (source_.starts_with(kHubPrefix)) {
    hub_.emplace(source_, on_notice);
    return;
  }
  const fs::path path = source_;
  if (std::error_code found_by_reading; !fs::is_directory(path, found_by_reading)) {
    const fs::path folder = path.has_parent_path() ? path.parent_path() : ".";
    if (path.filename() != kIndexFile) single_ = path;
    if (single_.empty() || path.filename() == kWeightsFile || path.extension() == ".onnx" ||
        files_ending_in(folder, {".safetensors"}).size() == 1)
      folder_ = folder;
    return;
  }
  folder_ = path;
  const std::vector<fs::path> all = files_ending_in(path, {".safetensors"});
  for (const char* name : {kWeightsFile, "best.safetensors", "last.safetensors"}) {
    if (single_.empty() && std::ranges::count(all, path / name) > 0) single_ = path / name;
  }
  if (!single_.empty() || find(kIndexFile, {})) return;
  const std::vector<fs::path> pickled = files_ending_in(path, {".bin", ".pth", ".pt"});
  require(all.size() == 1, "{}: the folder has no {}{}", source_, kWeightsFile,
          all.empty() && !pickled.empty() ? ", only PyTorch's own format. " + how_to_convert(pickled.front()) : "");
  require(all.front().filename() != "sound.safetensors", "{}: its run has saved no checkpoint yet", source_);
  single_ = all.front();
}

std::optional<fs::path> WeightFiles::find(const std::string& name, const HubModel::Check& check) {
  if (hub_) return hub_->file(name, check);
  std::error_code missing;
  return folder_ && fs::exists(*folder_ / name, missing) ? std::optional(*folder_ / name) : std::nullopt;
}

fs::path WeightFiles::required(const std::string& name) {
  const std::optional<fs::path> found = find(name, check_safetensors);
  if (!found && hub_) hub_->require_online(name);
  require(found.has_value(), "{}: its index lists {}, which is not there", source_, name);
  return *found;
}

nlohmann::json WeightFiles::object(const std::string& name) {
  const std::optional<fs::path> file = find(name, check_object);
  if (!file) return nlohmann::json::object();
  nlohmann::json json;
  try {
    json = parse_json(read_text(*file, 32), file->string() + ": it");
  } catch (const nlohmann::json::exception& error) {
    fail("{}: it is not JSON: {}", file->string(), error.what());
  }
  require(json.is_object(), "{}: it is not a JSON object", file->string());
  for (auto entry = json.begin(); entry != json.end();) entry = entry->is_null() ? json.erase(entry) : std::next(entry);
  return json;
}

Checkpoint WeightFiles::joined_shards(const nlohmann::json& index) {
  const nlohmann::json places = index.value("weight_map", nlohmann::json());
  require(places.is_object() && !places.empty() && std::ranges::all_of(places, &nlohmann::json::is_string),
          "{}: its {} has no weight_map of file names", source_, kIndexFile);
  std::optional<Checkpoint> all;
  for (const std::string& name : std::set<std::string>(places.begin(), places.end())) {
    require(name.find('/') == std::string::npos, "{}: its index lists {}, which lies in another folder", source_, name);
    Checkpoint shard = Checkpoint::load(required(name));
    if (!all) {
      all = std::move(shard);
      continue;
    }
    all->tensors.merge(shard.tensors);
    if (!shard.tensors.empty()) fail("{}: two of its shards hold {}", source_, shard.tensors.begin()->first);
  }
  for (const auto& [tensor, shard] : places.items())
    require(all->tensors.contains(tensor), "{}: its index lists {}, which no shard holds", source_, tensor);
  all->source = source_;
  return *std::move(all);
}

Checkpoint WeightFiles::file(const std::string& name) {
  const std::optional<fs::path> found = find(name, check_safetensors);
  require(found.has_value(), "{}: it has no {}", source_, name);
  return Checkpoint::load(*found);
}

Checkpoint WeightFiles::weights() {
  if (hub_ && (hub_->cached(kWeightsFile, check_safetensors) || !hub_->cached(kIndexFile)))
    single_ = find(kWeightsFile, check_safetensors).value_or("");
  if (!single_.empty()) {
    Checkpoint weights = Checkpoint::load(single_);
    if (hub_) weights.source = source_;
    return weights;
  }
  const nlohmann::json index = object(kIndexFile);
  if (index.empty() && hub_) hub_->require_online(kWeightsFile);
  require(!index.empty() || !hub_, "{}: the Hub has no such model, or the model has no {}", source_, kWeightsFile);
  return joined_shards(index);
}

}  // namespace mezzo
