#include "mezzo/framework/io/npz.h"

#include <cstring>
#include <regex>

#include "mezzo/framework/kernels/strided.h"
#include "mezzo/framework/net/archive.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {

namespace {

constexpr int64_t kMostNpzBytes = int64_t{1} << 32;

// Of NumPy's column-major order.
std::vector<uint8_t> in_row_major(const StoredTensor& stored, int64_t width) {
  Shape shape = stored.shape;
  Shape strides;
  for (int64_t step = width; const int64_t size : shape) strides.push_back(std::exchange(step, step * size));
  shape.push_back(width);
  strides.push_back(1);
  std::vector<uint8_t> bytes = stored.bytes;
  const Tensor given = Tensor::wrap(bytes.data(), {std::ssize(bytes)}, DType::kUInt8);
  copy_of(gather_strided(shape, given, {strides})).read_bytes(bytes.data());
  return bytes;
}

StoredTensor read_array(ArchiveReader& archive, int64_t& unclaimed) {
  std::array<uint8_t, 12> start{};
  require(archive.read(start.data(), 10) == 10 && std::memcmp(start.data(), "\x93NUMPY", 6) == 0 && start[6] == 1,
          "it is no array of numbers");
  std::string header(start[8] + 256 * start[9], 0);
  static const std::regex kHeader(
      R"(\{'descr': '[<|]([fiub])([1248])', 'fortran_order': (True|False), 'shape': \(([\d, ]*)\))");
  std::smatch parts;
  require(archive.read(header.data(), header.size()) == header.size(), "it is cut short");
  header.resize(std::min<size_t>(header.size(), 300));
  require(std::regex_search(header, parts, kHeader), "it is no array of little-endian numbers");
  const int64_t width = std::stoi(parts[2]);
  StoredTensor stored{parts[1] == "b" ? "BOOL" : fmt::format("{:c}{}", std::toupper(parts.str(1)[0]), 8 * width)};
  auto bytes = static_cast<double>(width);
  std::istringstream sizes(replaced(parts[4], ",", " "));
  for (int64_t size = 0; sizes >> size; bytes *= static_cast<double>(size)) stored.shape.push_back(size);
  require(bytes <= static_cast<double>(unclaimed), "the arrays take over 4 GiB; save them as several batches");
  stored.bytes.resize(static_cast<size_t>(bytes));
  unclaimed -= std::ssize(stored.bytes);
  char beyond = 0;
  require(
      archive.read(stored.bytes.data(), stored.bytes.size()) == stored.bytes.size() && archive.read(&beyond, 1) == 0,
      "its data do not fill its shape {}", stored.shape);
  if (parts[3] == "True" && !stored.bytes.empty()) stored.bytes = in_row_major(stored, width);
  return stored;
}

}  // namespace

std::map<std::string, StoredTensor> read_npz(const std::filesystem::path& path) {
  std::map<std::string, StoredTensor> arrays;
  std::string name;
  try {
    ArchiveReader archive(path);
    for (int64_t unclaimed = kMostNpzBytes; const std::optional<std::string> entry = archive.next_file();) {
      name = entry->ends_with(".npy") ? entry->substr(0, entry->size() - 4) : *entry;
      arrays[name] = read_array(archive, unclaimed);
    }
  } catch (const InvalidInput& error) {
    fail("{}: {}{}", path.string(), name.empty() ? "" : fmt::format("{:?}: ", name), error.what());
  }
  return arrays;
}

}  // namespace mezzo
