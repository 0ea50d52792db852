#pragma once

#include "mezzo/framework/run/model_card.h"
#include "mezzo/models/onnx/onnx_model.h"
#include "mezzo/models/onnx/source.h"

namespace mezzo {

// An ONNX file as an image classifier: one input of any batch size, logits as its one output, and a head that can be
// made anew for other classes.
class OnnxClassifier : public OnnxModel {
 public:
  // Sets the card's graph, its numbered classes, its channels and, where the file fixes it, its size.
  static OnnxClassifier read(OnnxSource source, ModelCard& card, const std::function<void(const std::string&)>& notice);
  // From the card's graph, with a fresh head for its classes and zeros for all other weights.
  explicit OnnxClassifier(const ModelCard& card);

  // The layer.
  const std::string& head() const { return head_; }

 private:
  explicit OnnxClassifier(OnnxSource source);
  OnnxClassifier(std::string head, bool channels_first, OnnxSource& source);

  std::string head_;
};

}  // namespace mezzo
