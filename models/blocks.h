#pragma once

#include <array>

#include "mezzo/models/sequence_layers.h"

namespace mezzo {

// Layers in a row, under names of their own.
class NamedSequence : public Module {
 public:
  template <std::derived_from<Module> Layer>
  NamedSequence&& then(const std::string& name, Layer layer) && {
    layers_.push_back(&add(name, std::move(layer)));
    return std::move(*this);
  }

 private:
  Tensor forward(const Tensor& x) override;

  std::vector<Module*> layers_;
};

// What tells one family's blocks from another's.
struct BlockStyle {
  std::array<std::string, 2> norms;
  std::array<std::string, 2> attention;  // its two linear layers
  std::array<std::string, 2> mlp;
  Tensor (*activation)(const Tensor&);
  float epsilon = 1e-6F;
  // Of the weights that write to the residual stream.
  float last_deviation = 0.02F;
  // Each branch ends in a gain for each channel, "ls1.gamma" or "ls2.gamma".
  bool layer_scale = false;
  float drop_path = 0;
};

// Two linear layers around an activation that is four times as wide.
NamedSequence make_mlp(int64_t width, const BlockStyle& style);

constexpr int64_t transformer_block_size(int64_t width) { return 12 * width * width + 13 * width; }

// Attention and then an MLP, each behind a layer norm and added to the stream.
class TransformerBlock : public Module {
 public:
  // In place of plain attention, of queries, keys and values. It is kept if the block recomputes.
  using Attend = std::function<Tensor(const Tensor&, const Tensor&, const Tensor&)>;

  TransformerBlock(int64_t width, int64_t heads, const BlockStyle& style);
  using Module::operator();
  Tensor operator()(const Tensor& x, const Attend& attend);

 private:
  class Attention;

  Tensor run(const Tensor& x, const Attend& attend);
  Tensor forward(const Tensor& x) override;

  Tensor through_ends(int branch, Tensor y);

  Module& first_norm_;
  Attention& attention_;
  Module& second_norm_;
  Module& mlp_;
  std::array<std::vector<Module*>, 2> ends_;
};

}  // namespace mezzo
