#include "mezzo/framework/export/onnx_file.h"

#include <fcntl.h>
#include <google/protobuf/io/zero_copy_stream_impl.h>
#include <unistd.h>
#include <charconv>
#include <cstring>

#include "mezzo/framework/runtime/util/files.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {

namespace {

namespace fs = std::filesystem;

// Calls work(T{}) with the C++ type of such elements; 16-bit floats are their bits.
template <class Work>
void with_element(int32_t element, Work work) {
  switch (element) {
    case onnx::fp32:
      return work(float{});
    case onnx::fp64:
      return work(double{});
    case onnx::i8:
      return work(int8_t{});
    case onnx::i16:
      return work(int16_t{});
    case onnx::i32:
      return work(int32_t{});
    case onnx::i64:
      return work(int64_t{});
    case onnx::u32:
      return work(uint32_t{});
    case onnx::u64:
      return work(uint64_t{});
    case onnx::u8:
    case onnx::boolean:
      return work(uint8_t{});
    default:
      return work(uint16_t{});
  }
}

// The type of Mezzo's that has the same bits, if there is one.
std::optional<DType> same_bits_as(int32_t element) {
  static const std::map<int32_t, DType> kTypes = {{onnx::fp32, DType::kFloat32},  {onnx::fp16, DType::kFloat16},
                                                  {onnx::bf16, DType::kBFloat16}, {onnx::i32, DType::kInt32},
                                                  {onnx::i64, DType::kInt64},     {onnx::u8, DType::kUInt8},
                                                  {onnx::boolean, DType::kUInt8}};
  return kTypes.contains(element) ? std::optional(kTypes.at(element)) : std::nullopt;
}

template <class To, class Range>
std::string packed_as(const Range& values) {
  std::string bytes(values.size() * sizeof(To), 0);
  for (char* at = bytes.data(); const auto value : values) {
    const auto own = static_cast<To>(value);
    std::memcpy(std::exchange(at, at + sizeof own), &own, sizeof own);
  }
  return bytes;
}

// Of a weight that lists its values in the field for their type.
std::string listed_bytes(const onnx::Weight& weight) {
  std::string bytes;
  with_element(weight.element(), [&]<class T>(T) {
    if constexpr (std::is_floating_point_v<T>) {
      bytes = packed_as<T>(weight.floats()) + packed_as<T>(weight.doubles());
    } else {
      bytes = packed_as<T>(weight.int32s()) + packed_as<T>(weight.int64s()) + packed_as<T>(weight.uint64s());
    }
  });
  return bytes;
}

int64_t bytes_needed_by(const onnx::Weight& weight) {
  require(dtype_of(weight.element()).has_value(), "the tensor {:?} has elements of ONNX's type {}, which Mezzo lacks",
          weight.name(), weight.element());
  int64_t bytes = numel_of(shape_of(weight));
  with_element(weight.element(), [&](auto element) { bytes *= sizeof element; });
  return bytes;
}

int64_t external_number(const onnx::Weight& weight, std::string_view key, int64_t otherwise) {
  const std::string text = property_of(weight.external(), key);
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), otherwise);
  require(text.empty() || (error == std::errc() && end == text.data() + text.size() && otherwise >= 0),
          "the {} of the data of {:?} is {:?}", key, weight.name(), text);
  return otherwise;
}

// `unclaimed` has the bytes of each file that no weight has taken, so that a small file cannot fill the memory.
void fetch_external(onnx::Weight& weight, const fs::path& model, std::map<fs::path, int64_t>& unclaimed) {
  const std::string location = property_of(weight.external(), "location");
  const fs::path given = model.parent_path() / location;
  std::error_code unknown;
  const fs::path path = fs::weakly_canonical(given, unknown);
  // The Hub's cache keeps links to both files, which lie together elsewhere.
  const auto lies_in = [&](const fs::path& folder) { return std::ranges::mismatch(folder, path).in1 == folder.end(); };
  require(location.find('\0') == std::string::npos && fs::path(location).is_relative() &&
              std::ranges::count(fs::path(location), "..") == 0 &&
              (lies_in(fs::canonical(model.parent_path())) || lies_in(fs::canonical(model).parent_path())),
          "the external data of {:?} lies at {:?}, outside the model's folder", weight.name(), location);
  const File file = File::to_read(given);
  const int64_t offset = external_number(weight, "offset", 0);
  const int64_t length = bytes_needed_by(weight);
  require(external_number(weight, "length", length) == length, "the external data of {:?} does not fill its shape {}",
          weight.name(), shape_of(weight));
  require(offset <= file.size() - length && (unclaimed.try_emplace(path, file.size()).first->second -= length) >= 0,
          "{:?} is too short for the external data of {:?}", location, weight.name());
  std::string& content = *weight.mutable_content();
  content.resize(length);
  require(lseek(file.descriptor(), offset, SEEK_SET) == offset && file.read(content.data(), length) == content.size(),
          "{:?} cannot be read", location);
  weight.clear_external();
  weight.clear_location();
}

void move_weights_out(onnx::Graph& graph, const fs::path& file) {
  constexpr size_t kSmall = 4096;  // a runtime reads sizes as it builds the graph
  std::vector<std::string> contents;
  size_t offset = 0;
  for (onnx::Weight& weight : *graph.mutable_weight()) {
    if (weight.content().size() <= kSmall) continue;
    const size_t length = contents.emplace_back(std::move(*weight.mutable_content())).size();
    weight.clear_content();
    weight.set_location(1);
    set_property(*weight.mutable_external(), "location", file.filename());
    set_property(*weight.mutable_external(), "offset", std::to_string(std::exchange(offset, offset + length)));
    set_property(*weight.mutable_external(), "length", std::to_string(length));
  }
  write_file(file, {contents.begin(), contents.end()});
}

}  // namespace

std::string property_of(const OnnxProperties& properties, std::string_view key) {
  const auto found = std::ranges::find(properties, key, &onnx::Property::key);
  return found != properties.end() ? found->value() : "";
}

void set_property(OnnxProperties& properties, const std::string& key, const std::string& value) {
  const auto found = std::ranges::find(properties, key, &onnx::Property::key);
  onnx::Property& property = found != properties.end() ? *found : *properties.Add();
  property.set_key(key);
  property.set_value(value);
}

std::optional<DType> dtype_of(int32_t element) {
  if (!onnx::Element_IsValid(element)) return std::nullopt;
  if (element == onnx::boolean) return DType::kBool;
  const DType dtype = same_bits_as(element).value_or(element == onnx::fp64 ? DType::kFloat32 : DType::kInt64);
  return is_floating(dtype) ? DType::kFloat32 : dtype;
}

onnx::Element element_of(DType dtype) {
  constexpr onnx::Element kByType[] = {onnx::fp32, onnx::fp32, onnx::fp32,   onnx::i32,
                                       onnx::u8,   onnx::i64,  onnx::boolean};
  return kByType[static_cast<int>(dtype)];
}

Shape shape_of(const onnx::Weight& weight) {
  Shape shape(weight.shape().begin(), weight.shape().end());
  double count = 1;
  for (const int64_t size : shape) count *= size >= 0 ? std::max(static_cast<double>(size), 1.0) : NAN;
  require(count <= 0x1p40, "the tensor {:?} cannot have the shape {}", weight.name(), shape);
  return shape;
}

Tensor values_of(const onnx::Weight& weight) {
  const Tensor stored = stored_values_of(weight);
  return converted(stored, is_half(stored.dtype()) ? DType::kFloat32 : stored.dtype());
}

Tensor stored_values_of(const onnx::Weight& weight) {
  const int64_t needed = bytes_needed_by(weight);
  const std::string listed = weight.has_content() ? "" : listed_bytes(weight);
  const std::string& bytes = weight.has_content() ? weight.content() : listed;
  const Shape shape = shape_of(weight);
  require(std::ssize(bytes) == needed, "the tensor {:?} has {} bytes of data, and its shape {} needs {}", weight.name(),
          bytes.size(), shape, needed);
  const DType dtype = dtype_of(weight.element()).value_or(DType::kFloat32);
  const Tensor stored = Tensor::empty(shape, same_bits_as(weight.element()).value_or(dtype));
  if (same_bits_as(weight.element())) {
    stored.write_bytes(bytes.data());
  } else {
    with_element(weight.element(), [&]<class T>(T element) {
      using Own = std::conditional_t<std::is_integral_v<T>, int64_t, float>;
      auto* out = stored.data<Own>();
      for (int64_t i = 0; i < stored.numel(); ++i) {
        std::memcpy(&element, &bytes[i * sizeof element], sizeof element);
        out[i] = static_cast<Own>(element);  // NOLINT(bugprone-signed-char-misuse)
      }
    });
  }
  return is_half(stored.dtype()) ? stored : converted(stored, dtype);
}

void set_values(onnx::Weight& weight, const Tensor& values) {
  drop_values(weight);
  weight.mutable_shape()->Assign(values.shape().begin(), values.shape().end());
  if (const std::optional<DType> dtype = same_bits_as(weight.element())) {
    const Tensor stored = converted(values, *dtype);
    weight.mutable_content()->resize(stored.bytes());
    return stored.read_bytes(weight.mutable_content()->data());
  }
  with_element(weight.element(), [&]<class T>(T) {
    weight.set_content(std::is_integral_v<T> ? packed_as<T>(values.integers()) : packed_as<T>(values.values()));
  });
}

// Clearing a field would keep its memory.
void drop_values(onnx::Weight& weight) {
  onnx::Weight bare;
  bare.set_name(weight.name());
  bare.set_element(weight.element());
  bare.mutable_shape()->Swap(weight.mutable_shape());
  bare.mutable_property()->Swap(weight.mutable_property());
  weight.Swap(&bare);
}

void for_each_graph(onnx::Graph& graph, const std::function<void(onnx::Graph&)>& work) {
  work(graph);
  for (onnx::Node& node : *graph.mutable_node()) {
    for (onnx::Attribute& attribute : *node.mutable_attribute()) {
      if (attribute.has_graph()) for_each_graph(*attribute.mutable_graph(), work);
    }
  }
}

onnx::Model read_onnx(const fs::path& file) {
  const File opened = File::to_read(file);
  onnx::Model model;
  require(opened.size() <= INT32_MAX && model.ParseFromFileDescriptor(opened.descriptor()) && model.has_graph(),
          "{}: it is no ONNX file, or it is damaged, or its graphs are nested over 30 deep", file.string());
  std::map<fs::path, int64_t> unclaimed;
  const auto fetch = [&](onnx::Weight& weight) {
    if (weight.location() == 1) fetch_external(weight, fs::absolute(file), unclaimed);
  };
  try {
    for_each_graph(*model.mutable_graph(), [&](onnx::Graph& graph) {
      std::ranges::for_each(*graph.mutable_weight(), fetch);
      for (onnx::Node& node : *graph.mutable_node()) {
        for (onnx::Attribute& attribute : *node.mutable_attribute()) {
          if (attribute.has_tensor()) fetch(*attribute.mutable_tensor());
        }
      }
    });
  } catch (const InvalidInput& error) {
    fail("{}: {}", file.string(), error.what());
  }
  return model;
}

// Protobuf holds at most 2 GiB.
void write_onnx(onnx::Model model, const fs::path& file) {
  if (model.ByteSizeLong() > 2'000'000'000) move_weights_out(*model.mutable_graph(), file.string() + ".data");
  write_file_with(file, [&](const File& opened) {
    google::protobuf::io::FileOutputStream stream(opened.descriptor(), 1 << 20);
    const bool is_written = model.SerializeToZeroCopyStream(&stream) && stream.Flush();
    require<MachineError>(is_written, "{}: {}", file.string(), std::generic_category().message(stream.GetErrno()));
  });
}

}  // namespace mezzo
