// For exports.py: writes model.onnx, and io.safetensors with an "input" and Mezzo's "output", for a model of the
// registry or for a network that uses many ops.

#include <mezzo/models.h>

#include <iostream>

using namespace mezzo;

namespace {

class ManyOps : public Module {
  Tensor forward(const Tensor& images) override {
    const int64_t batch = images.size(0);
    Tensor x = groups_(same_(images));
    x = leaky_relu(x, 0.2F) + relu6(x * 9) / 7 - hard_swish(x) * hard_sigmoid(x) + gelu_tanh(x) * silu(x) * tint_;
    x = avg_pool2d(where(x > 0.1F, sqrt(abs(x) + 1), clamp(x, -0.5F, 0)), {3, 2, 1}) + max_pool2d(x, {3, 2, 1});
    x = relu(batch_norm(x, gain_, gain_, {false, gain_.detach(), abs(gain_).detach(), 0.1F, 1e-3F}) + x);

    Tensor steps = rows_(reshape(permute(x, {0, -2, 1, 3}), {batch, -1, 8}));
    LstmState state{tanh(select(steps, 1, -1)), Tensor::full({batch, 8}, 0.5F)};
    steps = rms_(lstm_(steps, state)) + layer_norm(steps);
    const Tensor hidden = (select(steps, 2, 0) < 0) * -1e4F;
    const Tensor mask = reshape(hidden, {batch, 1, 1, -1});
    steps = attention_(steps, {.mask = mask, .causal = true}) + attention_(steps, slice(steps, 1, 1, -1), {});
    steps = steps + matmul(masked_softmax(matmul(steps, transpose(steps, 1, 2)), select(mask, 1, 0)), steps);

    const Tensor pooled = maximum(max_along(steps, 1), sum_along(steps, -2)) / (exp(mean_along(steps, 1)) + 1);
    const Tensor others = minimum(pow(abs(pooled), 1.5F), rsqrt(sigmoid(state.cell))) + log(softmax(state.hidden));
    const Tensor chosen =
        embedding(argmax(pooled), attention_.out.weight) + is_equal(pooled, pooled) * (pooled <= others);
    return concatenate({log_softmax(others), l2_normalize(pooled), chosen, expand(gain_, {batch, 8}),
                        expand(mse_loss(pooled, others) + binary_cross_entropy_with_logits(pooled, others), {batch, 1}),
                        reshape(matmul(pooled, gain_), {-1, 1}) + Tensor::full({batch, 1}, 2)},
                       1);
  }

  Conv2d& same_ = add("same", Conv2d(3, 8, {2, 3}, {.stride = {1, 2}, .padding = kSamePadding, .dilation = {3, 1}}));
  GroupNorm& groups_ = add("groups", GroupNorm(2, 8));
  BatchNorm& rows_ = add("rows", BatchNorm(8));
  Lstm& lstm_ = add("lstm", Lstm(8, 8));
  RmsNorm& rms_ = add("rms", RmsNorm(8));
  MultiheadAttention& attention_ = add("attention", MultiheadAttention(8, 2, 0.1F));
  Tensor gain_ = add_parameter("gain", random_uniform({8}, 0.5F, 1));
  Tensor tint_ = add_parameter("tint", random_normal({5, 1}));
};

// Norms and gains start as if they were not there.
void disturb(Module& model) {
  for (const auto& tensors : {model.parameters(), model.buffers()}) {
    for (const auto& [name, tensor] : tensors) {
      if (tensor.rank() == 1)
        tensor.copy_from(tensor.detach() * random_uniform(tensor.shape(), 0.7F, 1.1F) +
                         random_uniform(tensor.shape(), 0, 0.1F));
    }
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw InvalidInput("usage: exports MODEL|ops FOLDER");
  const std::string name = argv[1];
  std::unique_ptr<Module> model = std::make_unique<ManyOps>();
  Tensor input = random_normal({5, 7, 9, 3});
  if (name != "ops") {
    const ModelEntry& entry = model_entry(name);
    model = entry.build({name, false, std::vector<std::string>(10), {66, 66, 3}});
    input = entry.context > 0 ? random_uniform({5, 9}, 0, 50'000).to(DType::kInt32) : random_normal({5, 66, 66, 3});
  }
  model->to(Device::cpu(), Precision::kFp32);
  const NoGrad no_grad;
  disturb(*model);
  export_onnx(*model, input, std::filesystem::path(argv[2]) / "model.onnx");
  Checkpoint both{Sequential()};
  both.set("input", input.to(DType::kFloat32));
  both.set("output", infer(*model, input).outputs);
  both.save(std::filesystem::path(argv[2]) / "io.safetensors");
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
