// The part of a config that is about its images.

#include <algorithm>
#include <cmath>

#include "mezzo/framework/data/mirroring.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/vision/recipe.h"

namespace mezzo {
namespace {

std::optional<Fit> fit_asked_by(const config::Run& run, const Resizing& resizing) {
  constexpr Fit kFits[] = {Fit::kCrop, Fit::kCrop, Fit::kStretch, Fit::kPad};
  if (run.fit() != config::Fit::auto_) return kFits[run.fit()];
  if (run.augment()) return std::nullopt;
  return resizing.fit == Fit::kPad ? Fit::kPad : Fit::kStretch;
}

void override_statistic(std::vector<float>& values, const google::protobuf::RepeatedField<float>& given,
                        bool are_shares, std::string_view name) {
  if (given.empty()) return;
  require(given.size() == 1 || given.size() == std::ssize(values), "{} has {} values, and the images have {} channel{}",
          name, given.size(), values.size(), values.size() == 1 ? "" : "s");
  for (int c = 0; c < std::ssize(values); ++c) values[c] = given[c % given.size()] * (are_shares ? 255.0F : 1);
}

}  // namespace

std::string data_name(const config::Run& run) {
  return run.data().empty() ? "the embedded sample of Fashion-MNIST" : run.data();
}

DatasetOptions data_options(const config::Run& run, const Notify& notify, const Resizing& resizing) {
  return {.image_size = run.image_size(),
          .seed = run.seed(),
          .skip_bad_files = run.skip_bad_files(),
          .on_notice = notify,
          .resizing = resizing,
          .multi_label = run.multi_label(),
          .image_width = run.image_width(),
          .fit = fit_asked_by(run, resizing),
          .file_column = run.file_column(),
          .label_column = run.label_column(),
          .split_column = run.split_column(),
          .group_column = run.group_column()};
}

Dataset load_data(const config::Run& run, const DatasetOptions& options) {
  return run.data().empty() ? sample_dataset(options) : load_dataset(run.data(), options);
}

config::Fit::Kind fit_of(const ImageFormat& format) {
  const Resizing& resizing = format.resizing;
  return resizing.crops_at_random    ? config::Fit::crop
         : resizing.fit == Fit::kPad ? config::Fit::pad
                                     : config::Fit::stretch;
}

std::string resolve_mirroring(config::Run& run, const Dataset& data) {
  std::string remark;
  if (run.mirror() == config::Mirror::auto_) {
    const auto classes = classes_told_by_facing(data.train);
    run.set_mirror(classes ? config::Mirror::off : config::Mirror::on);
    if (run.augment())
      remark = classes ? fmt::format("Not mirroring the images, as '{}' and '{}' differ in which way they face",
                                     data.classes[classes->first], data.classes[classes->second])
                       : "Mirroring the images at random, as no classes differ in which way they face";
  }
  if (run.mirror() == config::Mirror::on || run.tta() == config::Views::single) return remark;
  run.set_tta(config::Views::single);
  return remark + (remark.empty() ? "" : ". ") + "Leaving out test-time augmentation, which would mirror the images";
}

PixelStatistics with_given_statistics(PixelStatistics statistics, const config::Run& run) {
  const auto is_share = [](float value) { return std::abs(value) <= 1; };
  const bool are_shares = std::ranges::all_of(run.mean(), is_share) && std::ranges::all_of(run.deviation(), is_share);
  require(std::ranges::all_of(run.mean(), [](float value) { return std::isfinite(value); }) &&
              std::ranges::all_of(run.deviation(), [](float value) { return std::isnormal(value) && value > 0; }),
          "a mean must be finite, and a deviation above 0");
  override_statistic(statistics.mean, run.mean(), are_shares, "mean");
  override_statistic(statistics.deviation, run.deviation(), are_shares, "deviation");
  return statistics;
}

}  // namespace mezzo
