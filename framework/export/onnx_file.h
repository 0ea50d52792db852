#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "mezzo/framework/export/onnx.pb.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// ONNX's files, tensors and properties.

using OnnxProperties = google::protobuf::RepeatedPtrField<onnx::Property>;

// Empty if there is none.
std::string property_of(const OnnxProperties& properties, std::string_view key);
void set_property(OnnxProperties& properties, const std::string& key, const std::string& value);

// The type that holds such elements: FP32 for all floating point. Nothing for strings, complex numbers and types of
// under 16 bits.
std::optional<DType> dtype_of(int32_t element);
onnx::Element element_of(DType dtype);

// These throw InvalidInput, with the weight's name, if its data do not fill its shape.
Shape shape_of(const onnx::Weight& weight);
Tensor values_of(const onnx::Weight& weight);
// The same, but that 16-bit floats stay so.
Tensor stored_values_of(const onnx::Weight& weight);
// In the weight's own type of element.
void set_values(onnx::Weight& weight, const Tensor& values);
void drop_values(onnx::Weight& weight);

// The graph, and all that its nodes hold.
void for_each_graph(onnx::Graph& graph, const std::function<void(onnx::Graph&)>& work);

// With its external data, which must lie in its own folder.
onnx::Model read_onnx(const std::filesystem::path& file);
// Weights of over 2 GB go to FILE.data.
void write_onnx(onnx::Model model, const std::filesystem::path& file);

}  // namespace mezzo
