// A sign test. Each feature of an image is larger either in the image or in its mirror image. Where mirroring is
// harmless that is a toss of a coin in every class, or at least the same coin.

#include "mezzo/framework/data/mirroring.h"

#include <Eigen/Core>
#include <algorithm>
#include <cmath>
#include <map>

#include "mezzo/framework/image/framing.h"
#include "mezzo/framework/runtime/error.h"
#include "mezzo/framework/runtime/util/thread_pool.h"

namespace mezzo {
namespace {

// A row for each pixel of a square, and a column for each channel.
using Maps = Eigen::Array<float, Eigen::Dynamic, Eigen::Dynamic>;
using Signs = Eigen::ArrayXf;

int64_t side_of(const Maps& square) { return std::llround(std::sqrt(square.rows())); }

// Of the 2x2 blocks at that stride: the sum of their pixels, times those weights in reading order.
Maps filtered(const Maps& pixels, int64_t stride, const std::array<float, 4>& weights) {
  const int64_t side = side_of(pixels);
  const int64_t count = (side - 2) / stride + 1;
  Maps result(count * count, pixels.cols());
  for (int64_t c = 0; c < pixels.cols(); ++c) {
    for (int64_t y = 0; y < count; ++y) {
      const float* top = &pixels(y * stride * side, c);
      for (int64_t x = 0; x < count; ++x, top += stride)
        result(y * count + x, c) =
            (weights[0] * top[0] + weights[1] * top[1]) + (weights[2] * top[side] + weights[3] * top[side + 1]);
    }
  }
  return result;
}

// The direction of edges whatever their colours, their strength, and which side is brighter.
Maps edges_of(const Maps& pixels) {
  const Maps across = filtered(pixels, 1, {-1, 1, -1, 1});
  const Maps down = filtered(pixels, 1, {-1, -1, 1, 1});
  const Eigen::ArrayXf xx = across.square().rowwise().sum();
  const Eigen::ArrayXf yy = down.square().rowwise().sum();
  const Eigen::ArrayXf strength = (xx + yy).sqrt() + 1e-3F;
  Maps edges(across.rows(), 5);
  edges << (xx - yy) / strength, 2 * (across * down).rowwise().sum() / strength, strength, across.rowwise().sum(),
      down.rowwise().sum();
  return edges / (std::sqrt(strength.square().mean()) + 1);
}

// At each scale, which edges lie beside which, wherever that is; and at a coarse one, where colours and edges lie.
std::vector<float> features_of(Maps pixels) {
  constexpr int64_t kReach = 2;
  std::vector<float> features;
  const auto add = [&](const Maps& values) {
    features.insert(features.end(), values.data(), values.data() + values.size());
  };
  for (int64_t side = side_of(pixels); side >= 4;
       side /= 2, pixels = filtered(pixels, 2, {0.25F, 0.25F, 0.25F, 0.25F})) {
    const Maps edges = edges_of(pixels);
    const int64_t length = side - 1;
    add(edges.colwise().mean());
    if (side == 8) add(pixels / 255);
    if (side == 8) add(edges.col(2));
    for (const auto& [down, right] :
         {std::pair<int64_t, int64_t>{0, kReach}, {kReach, 0}, {kReach, kReach}, {kReach, -kReach}}) {
      Eigen::Matrix<float, 5, 5> pairs = Eigen::Matrix<float, 5, 5>::Zero();
      const int64_t columns = length - std::abs(right);
      for (int64_t first = std::max<int64_t>(-right, 0); first < (length - down) * length; first += length) {
        pairs += edges.middleRows(first, columns)
                     .matrix()
                     .transpose()
                     .lazyProduct(edges.middleRows(first + down * length + right, columns).matrix());
      }
      add(pairs.array() / static_cast<float>(edges.rows()));
    }
  }
  return features;
}

Signs facing_of(const Image& image) {
  const Maps pixels = Eigen::Array<uint8_t, Eigen::Dynamic, Eigen::Dynamic>::Map(image.pixels.data(), image.channels,
                                                                                 image.height * image.width)
                          .transpose()
                          .cast<float>();
  Maps mirrored = pixels;
  for (int64_t first = 0; first < pixels.rows(); first += image.width)
    mirrored.middleRows(first, image.width).colwise().reverseInPlace();
  const std::vector<float> own = features_of(pixels);
  const Signs excess =
      Signs::Map(own.data(), std::ssize(own)) - Signs::Map(features_of(mirrored).data(), std::ssize(own));
  return (excess.abs() > 1e-4F).select(excess.sign(), 0);  // above the rounding of the sums
}

// All of it, as a square. Nothing for a file that cannot be read, which training names.
std::optional<Image> small_view_of(const ImageSet& images, int64_t image) try {
  const int64_t side = std::max(images.height, images.width) > 32 ? 64 : 32;
  if (images.streams())
    return read_image(images.files[image],
                      {.height = side, .width = side, .channels = images.channels, .range = images.range}, whole_box);
  const auto first = images.pixels.begin() + image * images.image_bytes();
  return resample({images.height, images.width, images.channels, {first, first + images.image_bytes()}},
                  whole_box(images.height, images.width), side, side);
} catch (const InvalidInput&) {
  return std::nullopt;
}

struct Tally {
  int32_t label;
  float images = 0;
  Signs mean;
  Signs variance;  // of that mean, for fair coins
};

Tally tally_of(const ImageSet& images, int32_t label, const std::vector<int64_t>& members, int64_t most) {
  std::vector<Signs> all(std::min(std::ssize(members), most));
  parallel_for(std::ssize(all), 1, [&](int64_t i, int64_t) {
    if (const auto view = small_view_of(images, members[i * members.size() / all.size()])) all[i] = facing_of(*view);
  });
  std::erase_if(all, [](const Signs& signs) { return signs.size() == 0; });
  Tally tally{label, static_cast<float>(all.size())};
  tally.mean = tally.variance = Signs::Zero(all.empty() ? 0 : all.front().size());
  for (const Signs& signs : all) {
    tally.mean += signs / tally.images;
    tally.variance += signs.abs() / (tally.images * tally.images);
  }
  return tally;
}

}  // namespace

std::optional<std::pair<int32_t, int32_t>> classes_told_by_facing(const ImageSet& images) {
  constexpr int64_t kMaxClasses = 1000;
  constexpr int64_t kMaxImages = 24'000;
  constexpr double kFalseAlarms = 0.05;
  constexpr double kLeastEffect = 0.33;  // of what classes that never face alike would show
  if (images.channels > 4) return std::nullopt;
  std::map<int32_t, std::vector<int64_t>> members;
  for (int64_t i = 0; i < images.size(); ++i) {
    for (const int32_t label : images.classes_of(i)) members[label].push_back(i);
  }
  std::vector<std::pair<int32_t, std::vector<int64_t>>> classes(members.begin(), members.end());
  std::ranges::stable_sort(classes, std::greater(), [](const auto& each) { return each.second.size(); });
  classes.resize(std::min(std::ssize(classes), kMaxClasses));
  if (classes.size() < 2) return std::nullopt;
  std::vector<Tally> tallies;
  for (const auto& [label, own] : classes) {
    Tally tally = tally_of(images, label, own, std::min<int64_t>(kMaxImages / std::ssize(classes), 128));
    if (tally.images > 0) tallies.push_back(std::move(tally));
  }

  std::optional<std::pair<int32_t, int32_t>> found;
  double strongest = 0;
  for (auto a = tallies.begin(); a != tallies.end(); ++a) {
    for (auto b = tallies.begin(); b != a; ++b) {
      const double z = std::sqrt(((a->mean - b->mean).square() / (a->variance + b->variance + 1e-12F)).maxCoeff());
      const double effect = z * std::sqrt(1 / a->images + 1 / b->images) / 2;
      // Half of the features only repeat another's sign.
      const auto trials = static_cast<double>(tallies.size() * (tallies.size() - 1) * a->mean.size()) / 4;
      if (z <= strongest || effect < kLeastEffect || trials * std::erfc(z / std::sqrt(2)) > kFalseAlarms) continue;
      strongest = z;
      found = std::minmax(a->label, b->label);
    }
  }
  return found;
}

}  // namespace mezzo
