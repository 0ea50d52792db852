#pragma once

#include <fmt/format.h>

#include <random>

#include "mezzo/tests/support/onnx_builder.h"

namespace mezzo {

enum class PlantedFault : uint8_t {
  kNone,
  kLargeStream,
  kLargeHidden,
  kSmallHidden,
  kSmallStream,
  kWrittenNorm,
  kSaturated
};

// A seeded residual network of "x" [rows, 16], whose weights hide one fault.
class PlantedNetwork : public OnnxBuilder {
 public:
  static constexpr int64_t kWidth = 16;

  PlantedNetwork(PlantedFault fault, int seed, int blocks = 3) : OnnxBuilder(17), fault_(fault), random_(seed) {
    manual_seed(seed);
    const float size = fault == PlantedFault::kLargeStream   ? 1e5F
                       : fault == PlantedFault::kSmallStream ? 1e-8F
                       : fault == PlantedFault::kWrittenNorm ? 500
                                                             : 1;
    epsilon_ = 1e-5F * size * size;
    std::string stream = dense("stem", input("x", {-1, kWidth}), size, size);
    const auto faulty = static_cast<int>(random_() % blocks);
    for (int block = 0; block < blocks; ++block) {
      const std::string name = "blocks." + std::to_string(block);
      const PlantedFault own = block == faulty ? fault : PlantedFault::kNone;
      const float hidden = own == PlantedFault::kLargeHidden || own == PlantedFault::kSaturated ? 1e6F
                           : own == PlantedFault::kSmallHidden                                  ? 1e-8F
                                                                                                : 1;
      const std::string normed = any_norm(name + ".norm", stream);
      std::string inner =
          node(own == PlantedFault::kSaturated     ? "Tanh"
               : hidden != 1 || random_() % 2 == 0 ? "Relu"
                                                   : "Sigmoid",
               {dense(name + ".up", normed, hidden, own == PlantedFault::kSaturated ? 100 * hidden : hidden)});
      if (random_() % 2 == 0)
        inner = node("Mul", {inner, node("Sigmoid", {dense(fmt::format("{}.gate", name), normed, 1, 1)})});
      stream = node("Add", {stream, dense(fmt::format("{}.down", name), inner,
                                          own == PlantedFault::kSaturated ? size : size / hidden, size)});
    }
    output(dense("head", any_norm("norm", stream), 1, 1), {-1, kWidth});
  }

 private:
  std::string dense(const std::string& name, const std::string& x, float of_weight, float of_bias) {
    layer = name;
    const std::string product = node(
        "MatMul", {x, node("Transpose", {constant(random_normal({kWidth, kWidth}, of_weight / 4), name + ".weight")})});
    return node("Add", {product, constant(random_normal({kWidth}, of_bias / 4), name + ".bias")});
  }

  std::string any_norm(const std::string& name, const std::string& x) {
    layer = name;
    const std::string gain = constant(random_uniform({kWidth}, 0.5F, 1.5F), name + ".weight");
    const uint32_t kind = random_() % (fault_ == PlantedFault::kWrittenNorm ? 2 : 3);
    if (kind == 2) return node("LayerNormalization", {x, gain}, {fmt::format(R"(name: "epsilon" real: {})", epsilon_)});
    const std::string squares = kind == 0 ? node("Mul", {x, x}) : node("Pow", {x, number(2)});
    const std::string mean = node("ReduceMean", {squares}, {R"(name: "axes" integers: -1)"});
    return node("Mul", {node("Div", {x, node("Sqrt", {node("Add", {mean, number(epsilon_)})})}), gain});
  }

  PlantedFault fault_;
  std::mt19937 random_;
  float epsilon_ = 0;
};

}  // namespace mezzo
