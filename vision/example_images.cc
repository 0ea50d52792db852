#include "mezzo/vision/example_images.h"

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/models/onnx/source.h"
#include "mezzo/models/published.h"
#include "mezzo/ops/shape/shape.h"
#include "mezzo/vision/recipe.h"

namespace mezzo {

namespace {

// A folder needs no labels.
ImageSet all_images_of(const config::Run& run, const ModelCard& card, const Notify& notice) {
  DatasetOptions options = data_options(run, notice, card.format.resizing);
  options.image_size = options.image_width = 0;
  if (run.data().empty()) return sample_dataset(options).validation;
  std::error_code named_when_read;
  const std::vector files = std::filesystem::is_directory(run.data(), named_when_read) ? images_in(run.data(), options)
                                                                                       : std::vector<std::string>();
  return files.empty() ? load_validation(run.data(), options).validation
                       : ImageSet{.labels = std::vector<int32_t>(files.size()), .files = files};
}

}  // namespace

OnnxInputs example_images(const OnnxImageInput& input, const ModelCard& card, const config::Run& run,
                          const Notify& notice) {
  constexpr int64_t kPixels = 16L * 224 * 224;
  const ImageSet all = all_images_of(run, card, notice);
  const int64_t wanted =
      std::min(std::clamp<int64_t>(kPixels / (card.format.height * card.format.width), 16, 256), all.size());
  ImageSet chosen =
      reformat(subset(all, [&](int64_t image) { return image * wanted % all.size() < wanted; }), card.format);
  for (const std::string& cause : run.skip_bad_files() ? remove_unreadable(chosen) : std::vector<std::string>())
    notice("Skipped " + cause);
  require(chosen.size() >= std::max<int64_t>(input.batch, 1), "{}: it has {} images, and a batch takes {}",
          data_name(run), chosen.size(), std::max<int64_t>(input.batch, 1));
  const int64_t rows = input.batch > 0 ? input.batch : std::max<int64_t>(chosen.size() / 4, 1);
  notice(fmt::format("The inputs are {} images of {}: {}", chosen.size() / rows * rows, data_name(run),
                     card.preprocessing()));
  return {
      static_cast<size_t>(chosen.size() / rows), [=, statistics = card.statistics](size_t batch) {
        const ImageSet own = subset(chosen, [&](int64_t image) { return std::cmp_equal(image / rows, batch); });
        const Tensor images =
            Loader(own, Device::cpu(), {.batch_size = rows, .shuffle = false, .statistics = statistics}).next().images;
        return OnnxBatch{{input.name, input.channels_first ? permute(images, {0, 3, 1, 2}) : images}};
      }};
}

OnnxInputs example_images(const std::string& file, const config::Run& run, const Notify& notice) {
  onnx::Model model = read_onnx(file);
  require(image_input_of(*model.mutable_graph()) != nullptr,
          "--data is for a model that takes images alone; give {} its inputs with --inputs", file);
  const OnnxImageInput input = naming_file(file, [&] { return OnnxImageInput(*model.mutable_graph()); });
  PretrainedWeights described{Checkpoint(std::map<std::string, Checkpoint>())};
  described.weights.source = file;
  ModelCard& card = described.card;
  card.format = {input.height, input.width, input.channels};
  read_onnx_card(described, model.property(), notice);
  warn_of_guessed_statistics(described, run, notice);
  card.statistics = with_given_statistics(card.statistics, run);
  set_image_size(card, run);
  return example_images(input, card, run, notice);
}

}  // namespace mezzo
