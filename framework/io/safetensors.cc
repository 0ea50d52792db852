// The format: the header's length in 8 bytes, a JSON header that says where each tensor lies, and the tensors' bytes.

#include "mezzo/framework/io/safetensors.h"

#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/files.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

using Json = nlohmann::json;

constexpr uint64_t kMaxHeaderBytes = 1 << 25;
constexpr const char* kMetadata = "__metadata__";

int64_t element_bytes(const std::string& dtype) {
  static const std::map<std::string, int64_t> kBytes = {{"BOOL", 1}, {"U8", 1},   {"I8", 1},  {"I16", 2},
                                                        {"F16", 2},  {"BF16", 2}, {"I32", 4}, {"F32", 4},
                                                        {"I64", 8},  {"U64", 8},  {"F64", 8}};
  require(kBytes.contains(dtype), "Mezzo does not read tensors of type {:?}", dtype);
  return kBytes.at(dtype);
}

Json read_header(const File& file, const std::filesystem::path& path) {
  uint64_t length = 0;
  require(file.read(&length, sizeof length) == sizeof length, "it is {}", file.size() == 0 ? "empty" : "cut short");
  char first = 0;
  file.read(&first, 1);
  const bool is_pytorchs =
      static_cast<uint32_t>(length) == 0x04034B50 || static_cast<uint16_t>(length) == 0x0280;  // zip, pickle
  require(first == '{', "it is not a safetensors file{}",
          is_pytorchs ? ", but PyTorch's. " + how_to_convert(path) : "");
  require(length >= 2 && length <= kMaxHeaderBytes, "its header claims {} bytes, and the limit is 32 MiB", length);
  std::string text(length, first);
  require(file.read(&text[1], length - 1) == length - 1, "it is cut short");
  return Json::parse(text, [](int depth, Json::parse_event_t, const Json&) {
    require(depth <= 3, "its header is nested too deeply");
    return true;
  });
}

std::vector<int64_t> sizes_of(const Json& list) {
  require(list.is_array(), "its header has a size that is no list");
  for (const Json& size : list)
    require(size.is_number_unsigned() && size <= uint64_t{1} << 48, "its header has an impossible size");
  return list.get<std::vector<int64_t>>();
}

Safetensors read(const File& file, const std::filesystem::path& path, bool with_bytes) {
  Json header = read_header(file, path);
  const int64_t start = lseek(file.descriptor(), 0, SEEK_CUR);
  const int64_t length = file.size();
  Safetensors content;
  if (const Json metadata = header[kMetadata]; !metadata.is_null()) metadata.get_to(content.metadata);
  header.erase(kMetadata);

  std::multimap<std::vector<int64_t>, std::string> by_place;
  for (const auto& [name, entry] : header.items()) by_place.emplace(sizes_of(entry.at("data_offsets")), name);
  int64_t end = 0;
  for (const auto& [place, name] : by_place) {
    StoredTensor& tensor = content.tensors[name] = {header[name].at("dtype"), sizes_of(header[name].at("shape"))};
    auto bytes = static_cast<double>(element_bytes(tensor.dtype));
    for (const int64_t size : tensor.shape) bytes *= static_cast<double>(size);
    require(place.size() == 2 && place[0] == end && static_cast<double>(place[1] - end) == bytes,
            "the place of {:?} does not match its shape", name);
    end = place[1];
    require(start + end <= length, "it is cut short");
    if (!with_bytes) continue;
    tensor.bytes.resize(place[1] - place[0]);
    require(file.read(tensor.bytes.data(), tensor.bytes.size()) == tensor.bytes.size(), "it is cut short");
  }
  require(length <= start + end, "it is longer than its header says");
  return content;
}

Safetensors read_naming(const std::filesystem::path& path, bool with_bytes) {
  const File file = File::to_read(path);
  try {
    return read(file, path, with_bytes);
  } catch (const Json::exception&) {
    fail("{}: its header is damaged", path.string());
  } catch (const InvalidInput& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

}  // namespace

std::string how_to_convert(const std::filesystem::path& pickled) {
  constexpr std::string_view kProgram =
      R"(import sys, torch, safetensors.torch; s = torch.load(sys.argv[1], "cpu", weights_only=True); )"
      R"(s = next((s[k] for k in ("state_dict", "model_state_dict", "model") if k in s), s); )"
      R"(safetensors.torch.save_file({k: v.contiguous().clone() for k, v in s.items()}, sys.argv[2]))";
  std::filesystem::path converted =
      pickled.filename() == "pytorch_model.bin" ? pickled.parent_path() / "model" : pickled;
  if (converted.extension() == ".safetensors") converted += ".converted.";
  return fmt::format("Convert it with: python -c '{}' {} {}", kProgram, shell_quoted(pickled),
                     shell_quoted(converted.replace_extension(".safetensors")));
}

Safetensors read_safetensors(const std::filesystem::path& path) { return read_naming(path, true); }
void check_safetensors(const std::filesystem::path& path) { read_naming(path, false); }

void write_safetensors(const std::filesystem::path& path, const std::map<std::string, StoredTensor>& tensors,
                       const std::map<std::string, std::string>& metadata) {
  Json header = {{kMetadata, metadata}};
  std::vector<std::string_view> pieces(2);
  size_t end = 0;
  // The widest first, so that a reader which maps the file finds every tensor aligned.
  for (const int64_t width : {8, 4, 2, 1}) {
    for (const auto& [name, tensor] : tensors) {
      if (element_bytes(tensor.dtype) != width) continue;
      header[name] = {
          {"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", {end, end + tensor.bytes.size()}}};
      pieces.emplace_back(reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size());
      end += tensor.bytes.size();
    }
  }
  std::string text;
  try {
    text = header.dump();
  } catch (const Json::exception&) {
    fail("{}: names and metadata must be UTF-8", path.string());
  }
  const uint64_t length = round_up(std::ssize(text), 8);
  require(length <= kMaxHeaderBytes, "{}: names and metadata may take at most 32 MiB", path.string());
  text.resize(length, ' ');
  pieces[0] = {reinterpret_cast<const char*>(&length), sizeof length};
  pieces[1] = text;
  write_file(path, pieces);
}

}  // namespace mezzo
