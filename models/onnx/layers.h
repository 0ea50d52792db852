#pragma once

#include "mezzo/framework/export/onnx_file.h"
#include "mezzo/models/onnx/onnx_model.h"
#include "mezzo/models/onnx/value.h"

namespace mezzo {

// Builds the tree of modules from dotted names, which may be any bytes.
class OnnxLayers {
 public:
  explicit OnnxLayers(OnnxLayer& root) : root_(root) {}
  // It adds no layer: a path ends at the last one that is there.
  static OnnxLayers of_finished(OnnxLayer& root);

  // Registers a parameter or a statistic under all its names.
  OnnxValue add(const onnx::Weight& weight, const Tensor& values);
  // The layers from below the root down to that one.
  std::vector<OnnxLayer*> chain_to(const std::string& path);
  // The layer that has this tensor as its `weight`; null if there is none.
  OnnxLayer* owner_of(const Tensor& parameter) const;

 private:
  // Makes one up if the owner has that name already.
  std::string free_name(const OnnxLayer& owner, std::string name);
  std::pair<OnnxLayer*, std::string> place_for(const std::string& name);

  OnnxLayer& root_;
  bool is_finished_ = false;
  std::map<std::pair<const OnnxLayer*, std::string>, OnnxLayer*> children_;
  std::map<std::pair<const OnnxLayer*, std::string>, int> taken_;
  std::map<const TensorImpl*, OnnxLayer*> owners_;
};

}  // namespace mezzo
