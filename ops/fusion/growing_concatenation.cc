// A batch norm of channels that grow by concatenation, as in a DenseNet. The channels lie in one buffer with room to
// spare, and keep their moments. So each norm copies and measures only the new ones, and reads a view of the buffer.

#include "mezzo/framework/graph/by_products.h"
#include "mezzo/framework/graph/views.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/ops/batch_norm/channel_rule.h"
#include "mezzo/ops/fusion/patterns.h"

namespace mezzo {
namespace {

struct GrowingChannels {
  Tensor buffer;  // undefined until it has grown once
  Tensor moments;
  int64_t filled = 0;
};

// On a tensor whose values are some of those channels.
struct PlaceInChannels {
  std::shared_ptr<GrowingChannels> channels;
  int64_t begin;
  int64_t width;  // which a reshape may have changed since
};

// The channels that the first operands are, and how many operands that takes. One at least must be new, or a recorded
// step would not read its inputs at all.
std::pair<std::shared_ptr<GrowingChannels>, size_t> known_start(const std::vector<Tensor>& operands) {
  std::shared_ptr<GrowingChannels> channels;
  int64_t end = 0;
  for (size_t i = 0; i + 1 < operands.size(); ++i) {
    const auto* place = by_product_of<PlaceInChannels>(operands[i]);
    if (place == nullptr || place->begin != end || place->width != operands[i].size(-1) ||
        (channels && place->channels != channels))
      break;
    channels = place->channels;
    end += operands[i].size(-1);
    if (end == channels->filled) return {channels, i + 1};
  }
  return {};
}

void copy_to_channels(const Tensor& part, const Tensor& buffer, int64_t begin) {
  const Shape shape{buffer.size(0), part.size(-1)};
  const View from = view_of(part.alias(shape));
  copy_strided(shape, from.base, from.layout, buffer, {{buffer.size(1), 1}, begin});
}

Tensor room_for_moments(int64_t channels, Device device) {
  return Tensor::empty({channels, sizeof(Moments)}, DType::kUInt8, device);
}

// Twice as much as it needs, so that all the copies add up to little.
void make_room(GrowingChannels& channels, std::span<const Tensor> known, const Tensor& x) {
  if (channels.buffer.defined() && channels.buffer.size(1) > x.size(-1)) return;
  const int64_t capacity = round_up(2 * x.size(-1), 64);
  const Tensor old =
      std::exchange(channels.buffer, Tensor::empty({x.numel() / x.size(-1), capacity}, x.dtype(), x.device()));
  if (old.defined()) {
    copy_strided({old.size(0), channels.filled}, old, {{old.size(1), 1}}, channels.buffer, {{capacity, 1}});
  } else {
    for (int64_t begin = 0; const Tensor& part : known)
      copy_to_channels(part, channels.buffer, std::exchange(begin, begin + part.size(-1)));
  }
  const Tensor moments = std::exchange(channels.moments, room_for_moments(capacity, x.device()));
  copy_elements(channels.moments.alias(moments.shape()), moments);
}

}  // namespace

Tensor grow_concatenation(const StatisticsCall& call) {
  const Tensor& x = call.x.values;
  const std::shared_ptr<const GraphNode> node = light_node_of(x);
  const Concatenation* parts = node ? node->as<Concatenation>() : nullptr;
  // A norm reads a view in place only if its whole buffer has under 2^31 elements.
  if (parts == nullptr || node->shape != x.shape() || parts->axis != x.rank() - 1 || x.numel() >= 1 << 29) return {};
  const std::vector<Tensor>& operands = node->operands;
  int64_t width = 0;
  for (const Tensor& operand : operands) {
    if (!has_packed_rows(operand, operand.size(-1))) return {};
    width += operand.size(-1);
  }
  if (width != x.size(-1)) return {};

  auto [channels, known] = known_start(operands);
  Statistics statistics = call;
  if (channels && known + 1 == operands.size()) {
    statistics.x = with_moments(operands.back());
    make_room(*channels, std::span(operands).first(known), x);
    copy_to_channels(operands.back(), channels->buffer, channels->filled);
    x.impl().storage->pending = node_of(tensor_of(start_of_rows(channels->buffer, x.shape())));
    x.impl().storage->origin = nullptr;
  } else {
    statistics.x = with_moments(x);
    channels = std::make_shared<GrowingChannels>(Tensor(), room_for_moments(width, x.device()));
  }
  channels->filled = width;
  for (size_t i = 0; i < operands.size(); ++i)
    attach(operands[i], PlaceInChannels{channels, parts->begins[i], operands[i].size(-1)});
  attach(x, PlaceInChannels{channels, 0, width});
  statistics.moments = channels->moments;
  return dispatch(x.device(), [&](auto backend) { return finish_statistics(backend, statistics); });
}

}  // namespace mezzo
