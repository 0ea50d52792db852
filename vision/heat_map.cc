// Activations times their gradients, summed over the channels (HiResCAM; Grad-CAM where a mean follows), at the last
// layer whose places still matter apart: a convolutional network's last map, or what a ViT's last attention reads.

#include <algorithm>
#include <cmath>
#include <ranges>

#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/ops/conv/conv.h"
#include "mezzo/ops/elementwise/elementwise.h"
#include "mezzo/ops/reduce/reduce.h"
#include "mezzo/vision/probabilities.h"
#include "mezzo/vision/trained_model.h"

namespace mezzo {
namespace {

// Of a map; or of tokens, which end in a grid of the image's shape.
Size2 grid_in(const Tensor& output, const Tensor& image) {
  if (output.rank() == 4) return {output.size(1), output.size(2)};
  for (int64_t patch = 1; output.rank() == 3 && patch <= std::min(image.size(1), image.size(2)); ++patch) {
    const Size2 grid{image.size(1) / patch, image.size(2) / patch};
    if (grid.height * grid.width <= output.size(1)) return grid;
  }
  return 0;
}

// So that backward goes no further than the probes, and leaves the parameters' gradients alone.
class [[nodiscard]] AllFrozen {
 public:
  explicit AllFrozen(Module& model) {
    model.visit([&](Module& layer) { before_.emplace_back(&layer, layer.is_frozen()); });
    model.freeze();
  }
  ~AllFrozen() noexcept(false) {
    for (const auto& [layer, frozen] : before_) layer->freeze(frozen);
  }
  AllFrozen(const AllFrozen&) = delete;
  AllFrozen& operator=(const AllFrozen&) = delete;

 private:
  std::vector<std::pair<Module*, bool>> before_;
};

}  // namespace

Tensor TrainedModel::heat_map(const ImageSet& images, int64_t image, int64_t class_index) const {
  constexpr size_t kLayersProbed = 48;
  require(image >= 0 && image < images.size() && class_index >= 0 && class_index < std::ssize(card_.classes),
          "heat_map: there is no image {} or no class {}", image, class_index);
  const ExecutionScope execution(kByRule);
  const Tensor input = loader_of(subset(images, [&](int64_t i) { return i == image; })).next().images;
  const Scoped wide(everything_in_fp32(), true);
  const AllFrozen frozen(*model_);

  std::vector<Module*> layers;
  model_->visit([&](Module& layer) { layers.push_back(&layer); });
  std::vector<Module::HookHandle> hooks;
  std::vector<std::pair<Tensor, Tensor>> probes;  // an output, and zeros added to it that collect its gradient
  for (Module* layer : layers | std::views::reverse | std::views::take(kLayersProbed)) {
    hooks.push_back(layer->on_output([&](const Tensor& output) {
      const Size2 grid = grid_in(output, input);
      if (grid.height * grid.width < 2) return output;
      return output + probes
                          .emplace_back(output.detach(),
                                        require_grad(Tensor::zeros(output.shape(), DType::kFloat32, output.device())))
                          .second;
    }));
  }
  const Tensor logits = (*model_)(input);
  if (!requires_grad(logits)) return {};
  std::vector<float> seed(logits.numel());
  seed[class_index] = 1;
  backward(logits, Tensor::from_values(seed, logits.shape(), logits.dtype(), logits.device()));

  for (const auto& [output, probe] : std::views::reverse(probes)) {
    const Size2 grid = grid_in(output, input);
    std::vector<float> heat = sum_along(output * grad(probe), -1).values();
    heat.erase(heat.begin(), heat.end() - grid.height * grid.width);
    if (std::ssize(heat) - std::ranges::count(heat, 0) < 2) continue;
    const auto [lowest, highest] = std::ranges::minmax(heat);
    const float floor = highest > 0 ? 0 : lowest;
    for (float& value : heat) value = value > floor ? (value - floor) / (highest - floor) : 0;
    return Tensor::from_values(heat, {grid.height, grid.width});
  }
  return {};
}

}  // namespace mezzo
