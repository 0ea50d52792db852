#pragma once

#include "mezzo/framework/export/onnx_file.h"

namespace mezzo {

// What training needs and ONNX does not say. It is read from the exporter's own notes where there are any, and else
// guessed from how a tensor is used. It is kept in the file's properties, so that it survives a checkpoint or an
// export.

enum class WeightRole : uint8_t {
  kConstant,
  kParameter,
  kStatistic,  // of a batch norm
  kKept,       // a constant that PyTorch's state_dict() has
};

// Of a weight.
inline constexpr const char* kNameKey = "mezzo.name";      // PyTorch's
inline constexpr const char* kTiesKey = "mezzo.ties";      // its other names, a line each
inline constexpr const char* kLayoutKey = "mezzo.layout";  // "filter", or "transposed" against PyTorch's
// Of a node.
inline constexpr const char* kLayerKey = "mezzo.layer";
inline constexpr const char* kPaddingKey = "mezzo.padding_idx";
inline constexpr const char* kArgumentsKey = "mezzo.arguments";  // of PyTorch's call, such as "%x, %p_fc_weight,"
// Of the graph.
inline constexpr const char* kLackedKey = "mezzo.lacks";  // PyTorch's tensors that the exporter left out, a line each
inline constexpr const char* kFoldedKey = "mezzo.folded";

WeightRole role_of(const onnx::Weight& weight);
void set_role(onnx::Weight& weight, WeightRole role);
// The op of PyTorch's that a node came from, such as "embedding"; empty if that is not known.
std::string source_of(const onnx::Node& node);
std::vector<std::string> lines_of(const std::string& text);

onnx::Node& add_onnx_node(onnx::Graph& graph, const std::string& op, const std::vector<std::string>& inputs,
                          const std::string& output, const std::string& layer);

void set_integer(onnx::Node& node, const std::string& name, int64_t value);

// These leave what is annotated already. Functions must have been inlined.
void annotate_nodes(onnx::Model& model);
void annotate_weights(onnx::Model& model);

}  // namespace mezzo
