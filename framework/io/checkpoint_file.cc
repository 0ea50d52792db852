// What makes a safetensors file Mezzo's: a format version, and checksums over all else.

#include <zlib.h>

#include <algorithm>

#include "mezzo/framework/io/checkpoint.h"
#include "mezzo/framework/io/json.h"

namespace mezzo {
namespace {

using Metadata = std::map<std::string, std::string>;

constexpr const char* kVersionKey = "mezzo.format_version";
constexpr const char* kChecksumsKey = "mezzo.checksums";
constexpr const char* kNoFiltersKey = "mezzo.no_filters";

uint64_t checksum(const std::string& text, const std::vector<uint8_t>& bytes = {}) {
  const uint64_t of_text = crc32_z(0, reinterpret_cast<const Bytef*>(text.data()), text.size());
  return bytes.empty() ? of_text : crc32_z(of_text, bytes.data(), bytes.size());
}

nlohmann::json checksums_of(const std::map<std::string, StoredTensor>& tensors, const Metadata& metadata) {
  std::string entries;
  for (const auto& [key, value] : metadata) entries += fmt::format("{}={}\n", key, value);
  nlohmann::json sums = {{"__metadata__", checksum(entries)}};
  for (const auto& [name, tensor] : tensors)
    sums[name] = checksum(fmt::format("{}[{}]", tensor.dtype, fmt::join(tensor.shape, ",")), tensor.bytes);
  return sums;
}

void verify(Checkpoint& checkpoint) {
  Metadata& metadata = checkpoint.metadata;
  const std::string& source = checkpoint.source;
  require(metadata.contains(kVersionKey) && metadata.contains(kChecksumsKey),
          "{}: it is damaged: its version or checksums are missing", source);
  // An older version lacks some entries, and each has a default that says what that version did.
  const std::string& version = metadata[kVersionKey];
  require(version.size() == 1 && version[0] >= '1' && version[0] <= '0' + Checkpoint::kFormatVersion,
          "{}: it has format version {:?}, and this Mezzo reads versions 1 to {}", source, version,
          Checkpoint::kFormatVersion);
  const auto stored = nlohmann::json::parse(metadata.extract(kChecksumsKey).mapped(), nullptr, false);
  const nlohmann::json found = checksums_of(checkpoint.tensors, metadata);
  for (const auto& [name, sum] : found.items())
    require(stored.contains(name) && stored[name] == sum, "{}: it is damaged: the checksum of {:?} is wrong", source,
            name);
  require(stored.size() == found.size(), "{}: it is damaged: a tensor is missing", source);
}

}  // namespace

Checkpoint Checkpoint::load(const std::filesystem::path& path) {
  Safetensors content = read_safetensors(path);
  Checkpoint checkpoint;
  checkpoint.source = path.string();
  checkpoint.tensors = std::move(content.tensors);
  checkpoint.metadata = std::move(content.metadata);
  checkpoint.is_foreign_ =
      std::ranges::none_of(checkpoint.metadata, [](const auto& entry) { return entry.first.starts_with("mezzo."); });
  if (!checkpoint.is_foreign_) verify(checkpoint);
  if (auto names = checkpoint.metadata.extract(kNoFiltersKey)) {
    try {
      parse_json(names.mapped(), checkpoint.source + ": its metadata").get_to(checkpoint.no_filters_);
    } catch (const nlohmann::json::exception&) {
      fail("{}: its {} is damaged", checkpoint.source, kNoFiltersKey);
    }
  }
  return checkpoint;
}

void Checkpoint::save(const std::filesystem::path& path) const {
  Metadata sealed = metadata;
  sealed["format"] = "pt";  // Hugging Face's loaders ask whose layout it is
  sealed[kVersionKey] = std::to_string(kFormatVersion);
  if (!no_filters_.empty())
    sealed[kNoFiltersKey] = nlohmann::json(no_filters_).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  sealed.erase(kChecksumsKey);
  const std::string checksums = checksums_of(tensors, sealed).dump();
  sealed[kChecksumsKey] = checksums;
  write_safetensors(path, tensors, sealed);
}

}  // namespace mezzo
