#pragma once

#include "mezzo/framework/export/onnx_file.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {

// A file's model, with its functions inlined and its annotations made.
struct OnnxSource {
  // Errors name the file.
  static OnnxSource read(const std::filesystem::path& file);
  static OnnxSource of(onnx::Model model, const std::string& name);

  onnx::Model model;
  std::string name;
  // Weights that have no values start as zeros.
  bool is_blank = false;
};

template <class Work>
auto naming_file(const std::string& file, Work work) try {
  return work();
} catch (const InvalidInput& error) {
  fail("{}: {}", file, error.what());
}

void drop_unread_nodes(onnx::Graph& graph);
// Turns dropout and drop-path off, and has batch norms use their running statistics.
void set_to_evaluation(onnx::Model& model);

}  // namespace mezzo
