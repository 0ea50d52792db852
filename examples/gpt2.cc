// Trains GPT-2 on a file, and prints a sample of what it has learnt. Run it again to resume.
// usage: gpt2 [--fp8] FILE FOLDER [STEPS [WEIGHTS]]
// FILE is text, whose bytes are the tokens, or a .bin of 16-bit tokens as nanoGPT and llm.c write. WEIGHTS are
// safetensors to start from, as transformers saves them.

#include <mezzo/models.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <iostream>
#include <random>
#include <span>

using namespace mezzo;

namespace {

constexpr int64_t kBatch = 16;
using Tokens = std::span<const uint16_t>;

std::vector<uint16_t> read_tokens(const std::filesystem::path& path, bool is_text) {
  std::ifstream file(path, std::ios::binary);
  if (!file || std::filesystem::is_directory(path)) throw InvalidInput(path.string() + ": it cannot be read");
  const std::vector<uint8_t> bytes(std::istreambuf_iterator<char>(file), {});
  if (is_text) return {bytes.begin(), bytes.end()};
  // llm.c begins with 256 numbers, of which the first tells 16-bit tokens from 32-bit ones.
  int32_t magic = 0;
  if (bytes.size() >= 1024) std::memcpy(&magic, bytes.data(), sizeof magic);
  if (magic == 20240801 || bytes.size() % 2 != 0) throw InvalidInput(path.string() + ": its tokens are not of 16 bits");
  const size_t start = magic == 20240520 ? 1024 : 0;
  std::vector<uint16_t> tokens((bytes.size() - start) / 2);
  std::copy(bytes.begin() + static_cast<int64_t>(start), bytes.end(), reinterpret_cast<uint8_t*>(tokens.data()));
  return tokens;
}

// Rows from places that are spread evenly over the tokens, and that depend on the batch's number alone.
class Windows : public BatchSource {
 public:
  Windows(Tokens tokens, int64_t length, int64_t batches, Device device)
      : tokens_(tokens), length_(length), batches_(batches), device_(device) {
    if (std::ssize(tokens) <= length)
      throw InvalidInput("the file needs over " + std::to_string(20 * (length + 1)) + " tokens");
  }

  Batch next() override {
    Batch batch{tensor_to_feed({kBatch, length_}, DType::kInt32, device_),
                tensor_to_feed({kBatch, length_}, DType::kInt32, device_)};
    feed_step([this, batch] {
      std::vector<int32_t> inputs;
      std::vector<int32_t> targets;
      for (int64_t row = next_ * kBatch; row < (next_ + 1) * kBatch; ++row) {
        const Tokens window = tokens_.subspan(row * 2'654'435'761 % (std::ssize(tokens_) - length_), length_ + 1);
        inputs.insert(inputs.end(), window.begin(), window.end() - 1);
        targets.insert(targets.end(), window.begin() + 1, window.end());
      }
      batch.images.write_bytes(inputs.data());
      batch.labels.write_bytes(targets.data());
      ++next_;
    });
    return batch;
  }
  void seek(int64_t batch) override { next_ = batch; }
  int64_t batches_per_epoch() const override { return batches_; }

 private:
  Tokens tokens_;
  int64_t length_;
  int64_t batches_;
  Device device_;
  int64_t next_ = 0;
};

// The window keeps one length, so that the GPU plans for one shape.
std::vector<int32_t> sample(Gpt2& model, Tokens prompt, int count) {
  std::mt19937 random(0);
  std::vector<int32_t> tokens(prompt.begin(), prompt.end());
  const int64_t length = std::ssize(prompt);
  for (int i = 0; i < count; ++i) {
    const Tensor ids = Tensor::from_labels({tokens.end() - length, tokens.end()}, model.device()).view({1, length});
    const std::vector<float> chances = softmax(select(infer(model, ids).outputs, 1, -1)).values();
    tokens.push_back(std::discrete_distribution<int32_t>(chances.begin(), chances.end())(random));
  }
  return {tokens.begin() + length, tokens.end()};
}

}  // namespace

int main(int argc, char** argv) try {
  std::vector<std::string> args(argv + 1, argv + argc);
  const bool in_fp8 = std::erase(args, "--fp8") > 0;
  if (args.size() < 2 || args.size() > 4) throw InvalidInput("usage: gpt2 [--fp8] FILE FOLDER [STEPS [WEIGHTS]]");
  const bool is_text = std::filesystem::path(args[0]).extension() != ".bin";
  const std::vector<uint16_t> tokens = read_tokens(args[0], is_text);
  const int64_t steps = args.size() > 2 ? std::stol(args[2]) : 1000;
  const Device device = Device::best();

  TrainingRun run({.folder = args[1], .on_notice = [](const std::string& text) { std::cerr << text << '\n'; }});
  std::optional<Checkpoint> weights;
  if (args.size() > 3 && run.continued() == nullptr) weights = Gpt2::from_transformers(Checkpoint::load(args[3]));
  Gpt2Options sizes =
      device.is_cuda() ? Gpt2Options() : Gpt2Options{.context = 64, .width = 64, .depth = 2, .heads = 1};
  if (is_text) sizes.vocabulary = 256;
  if (weights || run.continued() != nullptr) sizes = Gpt2::options_of(weights ? *weights : *run.continued());
  if (std::ranges::any_of(tokens, [&](uint16_t token) { return token >= sizes.vocabulary; }))
    throw InvalidInput("the file has tokens beyond the vocabulary of " + std::to_string(sizes.vocabulary));
  Gpt2 model(sizes);
  model.to(device, in_fp8 ? Precision::kFp8 : Precision::kFp16);
  if (weights) weights->restore(model);

  const Tokens held_out = Tokens(tokens).last(tokens.size() / 20);
  Windows validation(held_out, sizes.context, 20, device);
  Windows training(Tokens(tokens).first(tokens.size() - held_out.size()), sizes.context, steps, device);
  const float lr = 0.2F / static_cast<float>(sizes.width);
  Optimizer optimizer(model,
                      {{.rule = adamw_rule(0.9F, 0.95F),
                        .lr = lr,
                        .weight_decay = 0.1F,
                        .schedule = Schedule{Decay::kCosine, steps / 10, steps},
                        .no_decay = is_norm_or_bias}},
                      {.clip_norm = 1, .loss_scale = LossScaleOptions{.initial = 4096}});
  const Progress end =
      run.train(model, optimizer, training, &validation, next_token_loss,
                {.batch_size = kBatch, .checkpoint_every = 500}, {.on_progress = [](const Progress& at) {
                  std::cerr << "\rstep " << at.status.steps << ", loss " << at.status.loss << "  ";
                }});
  std::cerr << '\n';
  std::cout << "held-out loss " << end.validation.loss << '\n';
  if (in_fp8) std::cout << "products in FP8: " << std::ranges::count(model.sites(), true, &Site::fp8) << '\n';
  for (const int32_t token : sample(model, held_out.first(std::min<int64_t>(sizes.context, 128)), 300))
    std::cout << (is_text ? std::string(1, static_cast<char>(token)) : std::to_string(token) + " ");
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
