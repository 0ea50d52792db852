// Trains a language model on a file, and prints a sample of what it has learnt. Run it again to resume.
// usage: gpt2 [--fp8] [--lora] [--lr=X] FILE FOLDER [STEPS [WEIGHTS]]
// FILE is text, whose bytes are the tokens; a .bin of tokens as nanoGPT and llm.c write; or a .u32 of 32-bit tokens.
// WEIGHTS are GPT-2's safetensors as transformers saves them, or the folder or hf:OWNER/NAME of a Llama, Qwen or
// SmolLM.

#include <mezzo/models.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <iostream>
#include <span>

using namespace mezzo;

namespace {

namespace fs = std::filesystem;
using Tokens = std::span<const int32_t>;

// Of a token.
size_t bytes_in(const fs::path& path) { return path.extension() == ".u32" ? 4 : path.extension() == ".bin" ? 2 : 1; }

std::vector<int32_t> read_tokens(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file || fs::is_directory(path)) throw InvalidInput(path.string() + ": it cannot be read");
  const std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
  size_t size = bytes_in(path);
  // llm.c begins with 256 numbers, of which the first tells 16-bit tokens from 32-bit ones.
  int32_t magic = 0;
  if (size == 2 && bytes.size() >= 1024) std::memcpy(&magic, bytes.data(), sizeof magic);
  if (magic == 20240801) size = 4;
  if (bytes.size() % size != 0)
    throw InvalidInput(path.string() + ": its tokens are not of " + std::to_string(8 * size) + " bits");
  std::vector<int32_t> tokens;
  for (size_t at = magic == 20240520 || magic == 20240801 ? 1024 : 0; at < bytes.size(); at += size)
    std::memcpy(&tokens.emplace_back(), &bytes[at], size);
  return tokens;
}

struct Recipe {
  std::unique_ptr<LanguageModel> model;
  Precision precision;
  Shape batch;
  float lr;
  int32_t separator = -1;  // of documents
};

// `earlier` is the checkpoint of the run that this one resumes.
Recipe gpt2_recipe(const std::string& file, const Checkpoint* earlier, bool is_text, Device device) {
  Gpt2Options sizes =
      device.is_cuda() ? Gpt2Options() : Gpt2Options{.context = 64, .width = 64, .depth = 2, .heads = 1};
  if (is_text) sizes.vocabulary = 256;
  std::optional<Checkpoint> weights;
  if (!file.empty()) weights = Gpt2::from_transformers(Checkpoint::load(file));
  if (weights || earlier != nullptr) sizes = Gpt2::options_of(weights ? *weights : *earlier);
  auto model = std::make_unique<Gpt2>(sizes);
  if (weights) weights->restore(*model);
  return {std::move(model), Precision::kFp16, {16, sizes.context}, 0.2F / static_cast<float>(sizes.width)};
}

Recipe llama_recipe(const std::string& source, bool with_lora, Device device) {
  auto model = std::make_unique<Llama>(Llama::load(source));
  const std::vector<int32_t> stops = model->options().stop_tokens;
  const Shape batch{device.is_cuda() ? 8 : 2, std::min<int64_t>(model->context(), device.is_cuda() ? 1024 : 128)};
  return {std::move(model), Precision::kBf16, batch, with_lora ? 5e-4F : 5e-5F, stops.empty() ? -1 : stops.front()};
}

// Rows from places that are spread evenly over the tokens, and that depend on the batch's number alone.
class Windows : public BatchSource {
 public:
  Windows(Tokens tokens, const Recipe& recipe, int64_t batches) : tokens_(tokens), recipe_(recipe), batches_(batches) {
    if (std::ssize(tokens) <= recipe.batch[1])
      throw InvalidInput("the file needs over " + std::to_string(20 * (recipe.batch[1] + 1)) + " tokens");
  }

  Batch next() override {
    const auto fed = [&] { return tensor_to_feed(recipe_.batch, DType::kInt32, recipe_.model->device()); };
    Batch batch{fed(), fed(), {{"positions", fed()}}};
    feed_step([this, batch, rows = recipe_.batch[0], length = recipe_.batch[1]] {
      std::vector<int32_t> inputs;
      std::vector<int32_t> targets;
      std::vector<int32_t> positions;
      for (int64_t row = next_ * rows; row < (next_ + 1) * rows; ++row) {
        const Tokens window = tokens_.subspan(row * 2'654'435'761 % (std::ssize(tokens_) - length), length + 1);
        inputs.insert(inputs.end(), window.begin(), window.end() - 1);
        targets.insert(targets.end(), window.begin() + 1, window.end());
        std::ranges::copy(document_positions({window.begin(), window.end() - 1}, recipe_.separator),
                          std::back_inserter(positions));
      }
      batch.images.write_bytes(inputs.data());
      batch.labels.write_bytes(targets.data());
      batch["positions"].write_bytes(positions.data());
      ++next_;
    });
    return batch;
  }
  void seek(int64_t batch) override { next_ = batch; }
  int64_t batches_per_epoch() const override { return batches_; }

 private:
  Tokens tokens_;
  const Recipe& recipe_;
  int64_t batches_;
  int64_t next_ = 0;
};

// Where the context is full, it goes on from the last tokens.
std::vector<int32_t> sample(LanguageModel& model, Tokens prompt, int64_t count) {
  std::vector<int32_t> tokens(prompt.begin(), prompt.end());
  const int64_t length = std::ssize(prompt);
  while (std::ssize(tokens) < length + count) {
    const SamplingOptions options{.max_tokens = length + count - std::ssize(tokens), .seed = tokens.size()};
    std::ranges::copy(model.generate({tokens.end() - length, tokens.end()}, options), std::back_inserter(tokens));
  }
  return {tokens.begin() + length, tokens.end()};
}

}  // namespace

int main(int argc, char** argv) try {
  std::vector<std::string> args(argv + 1, argv + argc);
  const bool in_fp8 = std::erase(args, "--fp8") > 0;
  const bool with_lora = std::erase(args, "--lora") > 0;
  float lr = 0;
  std::erase_if(
      args, [&](const std::string& arg) { return arg.starts_with("--lr=") && (lr = std::stof(arg.substr(5))) > 0; });
  if (args.size() < (with_lora ? 4 : 2) || args.size() > 4)
    throw InvalidInput("usage: gpt2 [--fp8] [--lora] [--lr=X] FILE FOLDER [STEPS [WEIGHTS]]; --lora needs WEIGHTS");
  const bool is_text = bytes_in(args[0]) == 1;
  const std::vector<int32_t> tokens = read_tokens(args[0]);
  const fs::path folder = args[1];
  const int64_t steps = args.size() > 2 ? std::stol(args[2]) : 1000;
  const std::string source = args.size() > 3 ? args[3] : "";
  const bool is_llama = source.starts_with("hf:") || fs::is_directory(source);
  if (is_llama && is_text) throw InvalidInput("that model needs its own tokenizer's ids, in a .u32 file");
  const Device device = Device::best();

  TrainingRun run({.folder = folder, .on_notice = [](const std::string& text) { std::cerr << text << '\n'; }});
  const Recipe recipe =
      is_llama ? llama_recipe(source, with_lora, device) : gpt2_recipe(source, run.continued(), is_text, device);
  LanguageModel& model = *recipe.model;
  if (std::ranges::any_of(tokens, [&](int32_t token) { return token < 0 || token >= model.vocabulary(); }))
    throw InvalidInput("the file has tokens beyond the vocabulary of " + std::to_string(model.vocabulary()));
  if (with_lora) add_lora(model, {.rank = 16, .alpha = 32});
  model.to(device, in_fp8 ? Precision::kFp8 : recipe.precision);

  const Tokens held_out = Tokens(tokens).last(tokens.size() / 20);
  Windows validation(held_out, recipe, 20);
  Windows training(Tokens(tokens).first(tokens.size() - held_out.size()), recipe, steps);
  Optimizer optimizer(model,
                      {{.rule = adamw_rule(0.9F, 0.95F),
                        .lr = lr > 0 ? lr : recipe.lr,
                        .weight_decay = 0.1F,
                        .schedule = Schedule{Decay::kCosine, steps / 10, steps},
                        .no_decay = is_norm_or_bias}},
                      {.clip_norm = 1, .loss_scale = LossScaleOptions{.initial = 4096}});
  const LossOfBatch loss = [&](const Batch& batch) {
    return model.loss(batch.images, batch.labels, recipe.separator >= 0 ? batch["positions"] : Tensor());
  };
  const Progress end = run.train(model, optimizer, training, &validation, {},
                                 {.batch_size = recipe.batch[0], .checkpoint_every = 500, .loss_of_batch = loss},
                                 {.on_progress = [](const Progress& at) {
                                   std::cerr << "\rstep " << at.status.steps << ", loss " << at.status.loss << "  ";
                                 }});
  std::cerr << '\n';
  std::cout << "held-out loss " << end.validation.loss << '\n';
  if (in_fp8) std::cout << "products in FP8: " << std::ranges::count(model.sites(), true, &Site::fp8) << '\n';
  if (with_lora) save_lora(model, folder / "adapter", source);
  if (is_llama && !with_lora) static_cast<Llama&>(model).save(folder / "model");
  for (const int32_t token : sample(model, held_out.first((recipe.batch[1] + 3) / 4), 300))
    std::cout << (is_text ? std::string(1, static_cast<char>(token)) : std::to_string(token) + " ");
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
