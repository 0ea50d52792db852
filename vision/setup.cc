#include "mezzo/vision/setup.h"

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/vision/resume.h"

namespace mezzo {
namespace {

// A resumed run shows its images as it did, and reads its labels as it did.
DatasetOptions options_to_continue(const Checkpoint& continued, const ModelCard& theirs, const config::Run& run,
                                   const Notify& notify, Wording wording) {
  const ImageFormat& format = theirs.format;
  const Size2 size = run.image_size() > 0 ? image_size_of(run) : Size2{format.height, format.width};
  require(size.height == format.height && size.width == format.width && run.fit() == fit_of(format),
          "{}: it was trained on images of {}x{} with the fit {}, not of {}x{} with {}; to change that, use {}",
          continued.source, format.height, format.width, config::Fit::Kind_Name(fit_of(format)), size.height,
          size.width, config::Fit::Kind_Name(run.fit()), name_of_init(wording));
  DatasetOptions options = data_options(run, notify);
  options.format = format;
  options.classes = theirs.classes;
  options.resumes = true;
  return options;
}

// About a million pixels, from all over the set.
Tensor sample_of(const ImageSet& images, const PixelStatistics& statistics) {
  const int64_t every = std::max<int64_t>(images.size() * images.height * images.width >> 20, 1);
  const ImageSet few = subset(images, [&](int64_t image) { return image % every == 0; });
  return Loader(few, Device::cpu(), {.batch_size = few.size(), .shuffle = false, .statistics = statistics})
      .next()
      .images;
}

}  // namespace

Setup set_up(config::Run& run, const Checkpoint* continued, const Notify& notify, Wording wording, Device device,
             int ranks) {
  std::optional<PretrainedWeights> first;
  if (continued == nullptr && has_first_weights(run))
    first = load_for_use(run.init().empty() ? run.model() : run.init(), notify);
  const Checkpoint* weights = first ? &first->weights : continued;
  const ModelCard theirs = first ? first->card : continued != nullptr ? card_of(*continued) : ModelCard();
  if (weights != nullptr) {
    require(!run.has_model() || std::filesystem::path(run.model()).filename() == theirs.model,
            "{}: it holds a {}, and the model is {}", weights->source, theirs.model, run.model());
    if (!run.has_model()) run.set_model(theirs.model);
  }
  if (first) {
    const bool has_size = first->states_preprocessing || first->has_fixed_size || model_entry(theirs.model).adapt;
    if (run.image_size() == 0 && has_size) {
      run.set_image_size(theirs.format.height);
      if (theirs.format.width != theirs.format.height) run.set_image_width(theirs.format.width);
    }
    resolve_fine_tuning(run, theirs);
  }

  require(!run.has_model() || model_entry(run.model()).context == 0,
          "{} is a language model, and takes no images; examples/gpt2.cc trains one on text", run.model());
  DatasetOptions options = continued != nullptr ? options_to_continue(*continued, theirs, run, notify, wording)
                                                : data_options(run, notify, theirs.format.resizing);
  options.record = theirs.record;
  if (theirs.graph) options.channels = theirs.format.channels;
  Setup setup{load_data(run, options)};
  resolve_config(run, setup.data, ranks);
  setup.notice_of_mirroring = resolve_mirroring(run, setup.data);
  ModelCard& card = setup.card = card_for(run, setup.data);
  if (weights != nullptr) card.small_images = theirs.small_images;
  card.options = theirs.options;
  if (theirs.graph) std::tie(card.model, card.graph) = std::tie(theirs.model, theirs.graph);
  if (card.format.channels == theirs.format.channels) card.statistics = theirs.statistics;
  card.statistics = with_given_statistics(card.statistics, run);
  card.mirrors = run.mirror() == config::Mirror::on;
  card.record = theirs.record;
  if (continued != nullptr)
    require(card.classes == theirs.classes, "{}: its {} classes are not the {} of {}; to train on other data, use {}",
            continued->source, theirs.classes.size(), card.classes.size(), data_name(run), name_of_init(wording));
  setup.model = make_model(run, card, device);
  if (const auto& start = model_entry(card.model).start_from_images; start && weights == nullptr)
    start(*setup.model, sample_of(setup.data.train, card.statistics));
  if (first) {
    first->restore(*setup.model, card);
    warn_of_guessed_statistics(*first, run, notify);
    if (first->has_folded_norms)
      notify(fmt::format(
          "{} has its batch norms folded into its convolutions. It trains without them, so it needs a low rate, and "
          "PyTorch's model cannot load the result. To keep them, export model.train() with optimize=False",
          weights->source));
    notify(fmt::format(
        "Weights: {}{}", weights->source,
        first->has_head_for(card) ? "" : fmt::format(", with a new head for {} classes", card.classes.size())));
  }
  return setup;
}

}  // namespace mezzo
