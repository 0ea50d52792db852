#pragma once

#include <filesystem>
#include <functional>
#include <map>

#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/numerics/histogram.h"

namespace mezzo {

// Finds and repairs what goes wrong when an ONNX file runs in 16 bits. All of it runs on the CPU.

// A tensor for each input of the model, under its name, with the axes that the file has.
using OnnxBatch = std::map<std::string, Tensor>;

// Real inputs. A batch is read each time that it is needed, so their number costs no memory.
struct OnnxInputs {
  OnnxInputs(std::vector<OnnxBatch> batches);
  OnnxInputs(size_t batches, std::function<OnnxBatch(size_t)> reader) : count(batches), read(std::move(reader)) {}
  // Each is one batch, as safetensors or as NumPy's .npz.
  static OnnxInputs from_files(const std::vector<std::filesystem::path>& files);

  size_t count;
  std::function<OnnxBatch(size_t)> read;
  std::vector<std::string> names;  // for errors; may be empty
};

struct ConversionOptions {
  Precision precision = Precision::kFp16;  // or BF16
  // On the relative L2 error against FP32, of each output in each batch.
  double tolerance = 0.01;
};

struct OnnxNodeName {
  std::string node;  // its first output's, if it has none
  std::string op;
  std::string layer;

  // Such as: "node_add_7" (Add) in blocks.3
  std::string description() const;
};

struct NodeNumerics : OnnxNodeName {
  DType type = DType::kFloat32;
  // Of its results in the FP32 run.
  Histogram histogram;
  // The relative L2 errors of its own results and of the model's outputs, if it alone ran in 16 bits. A small cost is
  // an estimate. It is NaN where too many nodes overflow to try each.
  double error = 0;
  double cost = 0;
  // Why 16 bits are a danger here; empty if they are none.
  std::string risk;
};

struct OnnxNumerics {
  bool is_safe() const { return error <= options.tolerance && first_overflow == kNone; }
  // In a sentence or two, with the node to blame.
  std::string verdict() const;

  static constexpr size_t kNone = SIZE_MAX;

  ConversionOptions options;
  // The file has 16-bit types of its own, and ran with those. Otherwise all its nodes ran in 16 bits.
  bool is_as_written = false;
  double error = 0;  // the worst output's in the worst batch; infinite if that is not finite
  std::vector<NodeNumerics> nodes;
  // Places among those.
  size_t first_overflow = kNone;
  size_t first_not_finite = kNone;
};

OnnxNumerics measure_numerics(const std::filesystem::path& model, const OnnxInputs& inputs,
                              const ConversionOptions& options = {});

struct OnnxChange : OnnxNodeName {
  std::string reason;
};

struct Conversion {
  double share = 0;  // of the arithmetic of matmuls and convolutions that is in 16 bits, in percent
  double error = 0;  // of the written file: the worst output's in the worst batch
  // The error on inputs that no search for nodes has seen. Nothing if there were too few to hold any back.
  std::optional<double> held_back_error;
  std::vector<OnnxChange> rescaled;
  std::vector<OnnxChange> widened;  // beyond the precision table
  std::vector<OnnxChange> mended;   // they take a mask
};

// Writes a mixed-precision file with the same inputs and outputs. Throws Inaccurate, and writes nothing, if no matmul
// or convolution can stay in 16 bits within the tolerance.
Conversion convert_onnx(const std::filesystem::path& model, const OnnxInputs& inputs, const std::filesystem::path& out,
                        const ConversionOptions& options = {});

// Not part of the API.
struct OnnxSource;
Conversion convert_source(OnnxSource source, const OnnxInputs& inputs, const std::filesystem::path& out,
                          const ConversionOptions& options);

}  // namespace mezzo
