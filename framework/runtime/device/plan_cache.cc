#include "mezzo/framework/runtime/device/plan_cache.h"

#include <fmt/format.h>
#include <zlib.h>

#include <fstream>
#include <random>
#include <sstream>
#include <string_view>

#include "mezzo/framework/runtime/util/files.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

std::string checksum(std::string_view text) {
  return fmt::format("{:08x}", crc32_z(0, reinterpret_cast<const Bytef*>(text.data()), text.size()));
}

// The key is in the file too, so that two keys with one file name cannot be confused.
std::string header(const std::string& key, std::string_view value) {
  return fmt::format("{}\n{}\n", key, checksum(value));
}

}  // namespace

PlanCache::PlanCache() : folder_(cache_folder("plans")) {}

fs::path PlanCache::file_of(const std::string& key) const { return folder_ / (checksum(key) + ".plan"); }

std::optional<std::string> PlanCache::find(const std::string& key) const {
  if (folder_.empty()) return std::nullopt;
  std::ostringstream content;
  content << std::ifstream(file_of(key), std::ios::binary).rdbuf();
  const std::string_view text = content.view();
  const size_t header_size = header(key, "").size();
  if (text.size() < header_size || !text.starts_with(header(key, text.substr(header_size)))) return std::nullopt;
  return std::string(text.substr(header_size));
}

void PlanCache::store(const std::string& key, const std::string& value) const {
  if (folder_.empty()) return;
  std::error_code ignored;
  fs::create_directories(folder_, ignored);
  const fs::path draft = fmt::format("{}.{}", file_of(key).string(), std::random_device()());
  std::ofstream(draft, std::ios::binary) << header(key, value) << value;
  fs::rename(draft, file_of(key), ignored);
}

}  // namespace mezzo
