#include "mezzo/models/conversion/inputs.h"

#include <algorithm>

#include "mezzo/framework/io/npz.h"
#include "mezzo/framework/runtime/util/files.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/shape/shape.h"

namespace mezzo {

namespace {

struct ElementName {
  int32_t element;
  std::string_view of_safetensors;
  std::string_view of_numpy;
};

constexpr ElementName kElementNames[] = {
    {onnx::fp32, "F32", "float32"},   {onnx::fp64, "F64", "float64"}, {onnx::fp16, "F16", "float16"},
    {onnx::bf16, "BF16", "bfloat16"}, {onnx::i64, "I64", "int64"},    {onnx::i32, "I32", "int32"},
    {onnx::i16, "I16", "int16"},      {onnx::i8, "I8", "int8"},       {onnx::u64, "U64", "uint64"},
    {onnx::u32, "U32", "uint32"},     {onnx::u16, "U16", "uint16"},   {onnx::u8, "U8", "uint8"},
    {onnx::boolean, "BOOL", "bool"}};

OnnxBatch batch_in(const std::filesystem::path& file) {
  OnnxBatch batch;
  for (auto& [name, stored] :
       lower_case(file.extension()) == ".npz" ? read_npz(file) : read_safetensors(file).tensors) {
    const auto* type = std::ranges::find(kElementNames, stored.dtype, &ElementName::of_safetensors);
    require(type != std::end(kElementNames), "{}: {:?} has the type {}, which Mezzo lacks", file.string(), name,
            stored.dtype);
    onnx::Weight weight;
    weight.set_name(name);
    weight.set_element(type->element);
    weight.mutable_shape()->Assign(stored.shape.begin(), stored.shape.end());
    weight.mutable_content()->assign(stored.bytes.begin(), stored.bytes.end());
    batch[name] = naming_file(file.string(), [&] { return values_of(weight); });
  }
  return batch;
}

bool is_fixed_axis(const onnx::Port::Axis& axis) { return axis.has_size() && axis.size() >= 0; }

std::string wanted_by(const InferenceGraph& net) {
  std::vector<std::string> ports;
  for (const onnx::Port* port : net.graph.input_ports) {
    std::vector<std::string> axes;
    for (const onnx::Port::Axis& axis : port->type().tensor().shape().axis())
      axes.push_back(is_fixed_axis(axis) ? std::to_string(axis.size()) : axis.symbol().empty() ? "any" : axis.symbol());
    ports.push_back(
        fmt::format("{:?} as {} [{}]", port->name(),
                    std::ranges::find(kElementNames, port->type().tensor().element(), &ElementName::element)->of_numpy,
                    fmt::join(axes, ", ")));
  }
  return fmt::format("{} wants {}", net.source.name, fmt::join(ports, ", "));
}

// A type of the same kind and another width will do: NumPy makes float64 unasked.
Tensor fitted(const Tensor& given, const onnx::Port& port) {
  const onnx::Port::TensorType& type = port.type().tensor();
  const DType dtype = dtype_of(type.element()).value_or(DType::kFloat32);
  require(is_floating(given.dtype()) == is_floating(dtype), "{:?} holds {}", port.name(),
          is_floating(given.dtype()) ? "floating-point numbers" : "integers");
  const auto has_size = [](int64_t size, const onnx::Port::Axis& axis) {
    return !is_fixed_axis(axis) || size == axis.size();
  };
  require(!type.has_shape() || std::ranges::equal(given.shape(), type.shape().axis(), has_size),
          "{:?} has the shape {}", port.name(), given.shape());
  Tensor own = converted(moved(given, Device::cpu()), dtype).detach();
  require(!is_floating(dtype) || histogram_of(own).nans == 0, "{:?} holds NaN", port.name());
  return own;
}

}  // namespace

OnnxInputs::OnnxInputs(std::vector<OnnxBatch> batches)
    : count(batches.size()), read([all = std::move(batches)](size_t batch) { return all[batch]; }) {}

OnnxInputs OnnxInputs::from_files(const std::vector<std::filesystem::path>& files) {
  OnnxInputs inputs(files.size(), [files](size_t batch) { return batch_in(files[batch]); });
  for (const std::filesystem::path& file : files) File::to_read(file), inputs.names.push_back(file.string());
  return inputs;
}

void check_request(const OnnxInputs& inputs, const ConversionOptions& options) {
  require(inputs.count > 0, "it takes real inputs to tell whether a model is safe: random ones prove nothing");
  require(options.tolerance > 0 && std::isfinite(options.tolerance), "the tolerance must be above 0, not {}",
          options.tolerance);
  const HalfFormat checked(options.precision);
}

OnnxValues read_batch(const InferenceGraph& net, const OnnxInputs& inputs, size_t batch) {
  const OnnxBatch given = inputs.read(batch);
  try {
    for (const auto& [name, tensor] : given)
      require(std::ranges::count(net.graph.input_ports, name, &onnx::Port::name) > 0, "{:?} is no input of the model",
              name);
    OnnxValues values;
    for (const onnx::Port* port : net.graph.input_ports) {
      require(given.contains(port->name()), "{:?} is missing", port->name());
      values.emplace_back(fitted(given.at(port->name()), *port));
    }
    require(values.empty() || std::ranges::any_of(values, [](const OnnxValue& value) { return value.numel() > 0; }),
            "it is empty");
    return values;
  } catch (const InvalidInput& error) {
    fail("{}: {}. {}", batch < inputs.names.size() ? inputs.names[batch] : fmt::format("batch {}", batch + 1),
         error.what(), wanted_by(net));
  }
}

OnnxInputs in_two_or_more(const InferenceGraph& net, const OnnxInputs& inputs) {
  if (inputs.count > 1) return inputs;
  const OnnxValues whole = read_batch(net, inputs, 0);
  const int64_t rows = !whole.empty() && whole[0].rank() > 0 ? whole[0].size(0) : 0;
  std::vector<OnnxBatch> parts(2);
  for (size_t i = 0; i < whole.size(); ++i) {
    const onnx::Port& port = *net.graph.input_ports[i];
    const onnx::Port::Shape& shape = port.type().tensor().shape();
    if (rows < 2 || shape.axis().empty() || is_fixed_axis(shape.axis(0)) || whole[i].size(0) != rows) return inputs;
    const int64_t first_held_back = rows - std::max<int64_t>(rows / 4, 1);
    parts[0][port.name()] = slice(whole[i].plain(), 0, 0, first_held_back);
    parts[1][port.name()] = slice(whole[i].plain(), 0, first_held_back, rows);
  }
  return whole.empty() ? inputs : OnnxInputs(parts);
}

}  // namespace mezzo
