#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace mezzo {

struct StoredTensor {
  std::string dtype;  // as safetensors names it: "F32", "I64"
  std::vector<int64_t> shape;
  std::vector<uint8_t> bytes;

  bool operator==(const StoredTensor&) const = default;
};

struct Safetensors {
  std::map<std::string, StoredTensor> tensors;
  std::map<std::string, std::string> metadata;
};

// Throws InvalidInput with the file and the cause. It takes no more memory than the file's size.
Safetensors read_safetensors(const std::filesystem::path& path);
// The same checks, without reading the tensors.
void check_safetensors(const std::filesystem::path& path);

// A sentence with the command that makes such a file of one that torch.save() wrote.
std::string how_to_convert(const std::filesystem::path& pickled);

// Whole or not at all, even across a power cut.
void write_safetensors(const std::filesystem::path& path, const std::map<std::string, StoredTensor>& tensors,
                       const std::map<std::string, std::string>& metadata);

}  // namespace mezzo
