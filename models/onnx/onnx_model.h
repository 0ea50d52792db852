#pragma once

#include <filesystem>

#include "mezzo/framework/io/checkpoint.h"
#include "mezzo/models/lora/adaptable_layer.h"

namespace mezzo {

struct OnnxSource;

// One of the layers that an ONNX file's names tell of. It runs only as a part of its model.
class OnnxLayer : public AdaptableLayer {
 protected:
  Tensor forward(const Tensor& x) override;

 private:
  friend class OnnxLayers;
  friend class OnnxRunner;

  const std::function<Tensor(const Tensor&)>* body_ = nullptr;
};

struct OnnxModelOptions {
  // The file's inputs and outputs of four axes are [batch, channels, height, width], and yours are
  // [batch, height, width, channels]. Otherwise they are as the file has them.
  bool channels_first = true;
};

// An ONNX file as a model that trains, with PyTorch's names for its layers and weights:
//
//   OnnxModel model("net.onnx");
//   model.to(Device::best());
class OnnxModel : public OnnxLayer {
 public:
  struct Port {
    std::string name;
    DType dtype = DType::kFloat32;
    Shape shape;  // as you pass it, with -1 for a size that may vary
  };

  // Throws InvalidInput, with the cause, for a file that is damaged or has ops that Mezzo lacks.
  explicit OnnxModel(const std::filesystem::path& file, const OnnxModelOptions& options = {});
  // Not part of the API.
  OnnxModel(OnnxSource source, const OnnxModelOptions& options);
  OnnxModel(OnnxModel&&) noexcept;
  ~OnnxModel() override;

  // operator() is for a model of one input, and gives the first output. These give all.
  std::vector<Tensor> run(const std::vector<Tensor>& inputs);
  std::map<std::string, Tensor> run_named(const std::map<std::string, Tensor>& inputs);

  std::vector<Port> inputs() const;
  std::vector<std::string> output_names() const;

  // The exporter has merged batch norms into the convolutions before them.
  bool has_folded_norms() const;
  // Tensors of PyTorch's model that the file lacks, because no output needs them or they were folded away.
  std::vector<std::string> lacked_tensors() const;

  // What PyTorch's model loads: merged_weights(), with its constant buffers and each name of a tied weight.
  Checkpoint state_dict() const;
  // The way back. A plain Checkpoint(model) will do too.
  void load_state_dict(Checkpoint weights);
  // The file that it came from, with the present weights, and for evaluation: nothing in it drops at random.
  void save(const std::filesystem::path& file, const std::map<std::string, std::string>& metadata = {}) const;
  // Not part of the API: what save() writes.
  OnnxSource source(const std::map<std::string, std::string>& metadata) const;
  // Not part of the API: another export of the same network, which runs on this one's weights and layers. Returns its
  // number, and the parameters that only it has, which stay as they are in its file. The first graph is 0.
  std::pair<size_t, std::vector<std::string>> add_graph(OnnxSource source);
  std::vector<Tensor> run_graph(size_t graph, const std::vector<Tensor>& inputs);

 private:
  struct Parts;

  Tensor forward(const Tensor& x) override;
  std::vector<Tensor> compute(Parts& parts, const std::vector<Tensor>& inputs);

  std::unique_ptr<Parts> parts_;
  std::vector<std::unique_ptr<Parts>> other_graphs_;
};

}  // namespace mezzo
