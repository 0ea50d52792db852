// Looks into the files of a listing: which can be read, what they are like, and whether they stay in memory.

#include <algorithm>
#include <cmath>

#include "mezzo/framework/data/readers.h"
#include "mezzo/framework/image/framing.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/util/thread_pool.h"

namespace mezzo {
namespace {

constexpr int64_t kLargestKeptSize = 128;
constexpr int64_t kUsualSize = 224;
constexpr int64_t kMaxFilesCheckedAhead = 20'000;
constexpr int64_t kMaxBytesHeld = int64_t{1} << 29;

struct Inspection {
  PictureFacts facts;  // with no size, for a file that was not looked at
  std::string why_unreadable;
};

std::vector<Inspection> inspect(const std::vector<std::string>& files, const std::function<bool(int64_t)>& is_wanted) {
  std::vector<Inspection> all(files.size());
  parallel_for(std::ssize(files), 1, [&](int64_t i, int64_t) {
    try {
      if (is_wanted(i)) all[i].facts = inspect_image(files[i]);
    } catch (const InvalidInput& error) {
      all[i].why_unreadable = error.what();
    }
  });
  return all;
}

double quantile(std::vector<double> values, double share) {
  const auto place = values.begin() + std::llround(share * static_cast<double>(values.size() - 1));
  std::ranges::nth_element(values, place);
  return *place;
}

// From the least value to the greatest, but a few hot pixels or odd files must not crowd all others into one level.
ValueRange range_of(const std::vector<PictureFacts>& pictures) {
  ValueRange all{INFINITY, -INFINITY};
  std::vector<double> lows;
  std::vector<double> highs;
  for (const PictureFacts& picture : pictures) {
    if (!picture.spread) continue;
    all = {std::min(all.low, picture.spread->all.low), std::max(all.high, picture.spread->all.high)};
    lows.push_back(picture.spread->bulk.low);
    highs.push_back(picture.spread->bulk.high);
  }
  if (lows.empty()) return {};
  // Beside files of 8 bits, white must be white in both: the top of the bits that are in use.
  if (lows.size() < pictures.size() && all.low >= 0) {
    for (const double white : {1, 255, 1023, 4095, 16383, 65535}) {
      if (all.high <= white) return {0, white};
    }
  }
  if (!all.is_set()) return {};
  const ValueRange bulk{quantile(lows, 0.02), quantile(highs, 0.98)};
  const double span = bulk.high - bulk.low;
  return bulk.is_set() ? ValueRange{std::max(all.low, bulk.low - span), std::min(all.high, bulk.high + span)} : all;
}

Survey survey_of(const std::vector<PictureFacts>& pictures) {
  constexpr int64_t kSamples = 64;
  constexpr double kLong = 1.8;  // beyond 16:9
  const int64_t samples = std::min(std::ssize(pictures), kSamples);
  const PictureFacts& first = pictures.front();
  bool keeps_size = std::max(first.height, first.width) <= kLargestKeptSize;
  for (int64_t i = 1; i < samples; ++i) {
    const PictureFacts& other = pictures[i * pictures.size() / samples];
    keeps_size = keeps_size && other.height == first.height && other.width == first.width;
  }
  std::vector<double> aspects;
  std::vector<double> areas;
  for (const auto& [height, width, spread] : pictures) {
    aspects.push_back(static_cast<double>(width) / static_cast<double>(height));
    areas.push_back(static_cast<double>(height * width));
  }
  Survey survey{keeps_size ? ImageFormat{first.height, first.width, 3} : ImageFormat{kUsualSize, kUsualSize, 3, true},
                quantile(aspects, 0.5), quantile(areas, 0.5),
                10 * std::ranges::count_if(aspects, [](double each) { return std::max(each, 1 / each) > kLong; }) >=
                    std::ssize(aspects)};
  survey.format.range = range_of(pictures);
  return survey;
}

// The median picture's shape, with no more pixels than usual, and enough for a network's strides each way.
void take_own_shape(ImageFormat& format, const Survey& survey) {
  const double area = std::min<double>(survey.area, kUsualSize * kUsualSize);
  const auto side = [](double exact) { return std::clamp<int64_t>(std::llround(exact / 8) * 8, 32, 2048); };
  format.height = side(std::sqrt(area / survey.aspect));
  format.width = side(std::sqrt(area * survey.aspect));
}

void read_into_memory(ImageSet& images) {
  const ImageFormat format = images.format();
  images.pixels.resize(images.size() * images.image_bytes());
  parallel_for(images.size(), 16, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const Image image = read_image(images.files[i], format,
                                     [&](int64_t height, int64_t width) { return centre_box(height, width, format); });
      std::ranges::copy(image.pixels, images.pixels.begin() + i * images.image_bytes());
    }
  });
  images.files = std::vector<std::string>();
}

}  // namespace

std::vector<std::string> remove_unreadable(ImageSet& images) {
  const std::vector<Inspection> found = inspect(images.files, [](int64_t) { return true; });
  std::vector<std::string> causes;
  for (const Inspection& each : found) {
    if (!each.why_unreadable.empty()) causes.push_back(each.why_unreadable);
  }
  if (!causes.empty()) images = subset(images, [&](int64_t image) { return found[image].why_unreadable.empty(); });
  return causes;
}

Survey inspect_files(Listing& listing, const DatasetOptions& options) {
  // Reading a large set once more at every start would cost more than meeting a bad file in the first epoch.
  const int64_t count = listing.images.size();
  const int64_t step = options.skip_bad_files || count <= kMaxFilesCheckedAhead ? 1 : count / 256;
  const std::vector<Inspection> found = inspect(listing.images.files, [&](int64_t i) { return i % step == 0; });
  const bool trains = !std::ranges::all_of(listing.entries, &Listing::Entry::is_held_out);
  std::vector<std::string> unreadable;
  std::vector<PictureFacts> pictures;
  for (int64_t i = 0; i < count; ++i) {
    if (!found[i].why_unreadable.empty()) unreadable.push_back(found[i].why_unreadable);
    if (found[i].facts.height > 0 && listing.entries[i].is_held_out != trains) pictures.push_back(found[i].facts);
  }
  if (const size_t bad = unreadable.size(); bad > 0 && !options.skip_bad_files) {
    fail("{}. {} file{} cannot be read; --skip-bad-files leaves such files out", unreadable.front(), bad,
         bad == 1 ? "" : "s");
  }
  for (const std::string& cause : unreadable) options.notice("Skipping " + cause);
  listing.skipped.insert(listing.skipped.end(), unreadable.begin(), unreadable.end());
  if (!unreadable.empty()) listing.keep([&](int64_t image) { return found[image].why_unreadable.empty(); });
  return pictures.empty() ? Survey{{kUsualSize, kUsualSize, 3, true}} : survey_of(pictures);
}

ImageFormat format_for(const Survey& survey, const DatasetOptions& options) {
  if (options.format) return *options.format;
  ImageFormat format = survey.format;
  require(options.channels == 0 || options.channels == 1 || options.channels == 3,
          "images have 1 or 3 channels, not {}", options.channels);
  if (options.channels > 0) format.channels = options.channels;
  const bool is_long = format.photographs && survey.has_long_pictures && options.fit != Fit::kCrop;
  if (is_long) take_own_shape(format, survey);
  if (options.image_size > 0) {
    format.height = options.image_size;
    format.width = options.image_width > 0 ? options.image_width : options.image_size;
  }
  const bool is_reshaped = format.height * survey.format.width != format.width * survey.format.height;
  const Resizing& given = options.resizing;
  const Fit fit = options.fit.value_or(!given.crops_at_random                            ? given.fit
                                       : is_long || (!format.photographs && is_reshaped) ? Fit::kStretch
                                                                                         : Fit::kCrop);
  format.resizing = fit != Fit::kCrop       ? Resizing{1, given.interpolation, fit, false, given.fill}
                    : given.crops_at_random ? given
                                            : Resizing{.interpolation = given.interpolation};
  return format;
}

void hold_small_files(Dataset& data) {
  const int64_t bytes = (data.train.size() + data.validation.size()) * data.train.image_bytes();
  if (!data.train.streams() || data.train.photographs || bytes > kMaxBytesHeld) return;
  read_into_memory(data.train);
  read_into_memory(data.validation);
}

}  // namespace mezzo
