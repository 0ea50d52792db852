#include <algorithm>

#include "mezzo/ops/conv/cpu/index_map.h"

namespace mezzo {
namespace {

// Takes origins that count in the source, and makes them count in its copy.
IndexMap with_copy(IndexMap index_map, int64_t filter, int64_t together) {
  together = std::min(std::max<int64_t>(together, 2), index_map.length());
  const int64_t start = index_map.origins.front();
  if (index_map.origins[together - 1] + index_map.reach - start <= together * filter) {
    for (int64_t at = start; at < index_map.origins.back() + index_map.reach; ++at) index_map.sources.push_back(at);
    for (int64_t& origin : index_map.origins) origin -= start;
    return index_map;
  }
  index_map.sources.resize(index_map.length() * filter);
  for (IndexMap::Phase& phase : index_map.phases) {
    for (IndexMap::Tap& tap : phase.taps) {
      for (int64_t i = 0; i < index_map.length(); ++i)
        index_map.sources[i * filter + tap.index] = index_map.origins[i] + tap.offset;
      tap.offset = tap.index;
    }
  }
  index_map.origins = evenly_spaced(index_map.length(), filter);
  index_map.reach = filter;
  return index_map;
}

// The copies of the images lie one below another.
int64_t top_of(const IndexMap& rows, int64_t line) {
  return line / rows.length() * std::ssize(rows.sources) + rows.origins[line % rows.length()];
}

struct Stretch {
  int64_t place;
  int64_t count;
};

// The parts of a copy that can each be read in one go.
std::vector<Stretch> stretches_of(const IndexMap& index_map) {
  std::vector<Stretch> stretches;
  for (int64_t place = 0; place < std::ssize(index_map.sources); ++place) {
    if (index_map.is_padding(place)) continue;
    if (place == 0 || index_map.is_padding(place - 1) || index_map.sources[place - 1] + 1 != index_map.sources[place])
      stretches.push_back({place, 0});
    ++stretches.back().count;
  }
  return stretches;
}

void append_shifted(std::vector<int64_t>& all, const std::vector<int64_t>& more, int64_t shift) {
  std::ranges::transform(more, all.insert(all.end(), more.begin(), more.end()), [=](int64_t at) { return at + shift; });
}

}  // namespace

IndexMap IndexMap::forward(const ConvAxis& axis, int64_t together) {
  IndexMap index_map{axis.length, axis.reach()};
  index_map.phases.resize(1);
  for (int64_t i = 0; i < axis.filter; ++i) index_map.phases[0].taps.push_back({i, i * axis.dilation});
  for (int64_t i = 0; i < axis.out_length(); ++i) index_map.origins.push_back(i * axis.stride - axis.padding);
  return with_copy(std::move(index_map), axis.filter, together);
}

IndexMap IndexMap::backward(const ConvAxis& axis, int64_t together) {
  const int64_t before = (axis.reach() - 1) / axis.stride;
  IndexMap index_map{axis.out_length(), before + 1, axis.padding, axis.stride};
  for (int64_t i = 0; i < axis.filter; ++i) {
    const int64_t remainder = i * axis.dilation % axis.stride;
    auto phase = std::ranges::find(index_map.phases, remainder, &Phase::remainder);
    if (phase == index_map.phases.end()) phase = index_map.phases.insert(phase, {remainder});
    phase->taps.push_back({i, before - i * axis.dilation / axis.stride});
  }
  for (int64_t i = 0; i < axis.length; ++i) index_map.origins.push_back((i + axis.padding) / axis.stride - before);
  return with_copy(std::move(index_map), axis.filter, together);
}

std::unique_ptr<float[]> SweptImages::row_tile(Lines lines) const {
  const int64_t top = top_of(rows, lines.begin);
  const int64_t height = top_of(rows, lines.end - 1) + rows.reach - top;
  const std::vector<Stretch> stretches = stretches_of(columns);
  auto values = std::make_unique_for_overwrite<float[]>(height * row_tile_width());
  float* filled = values.get();
  for (int64_t row = 0; row < height; ++row) {
    const auto [image, inside] = std::div(top + row, std::ssize(rows.sources));
    if (rows.is_padding(inside)) continue;
    const int64_t first_pixel = (image * rows.source_length + rows.sources[inside]) * columns.source_length;
    for (const auto [place, count] : stretches) {
      float* start = &values[row * row_tile_width() + place * channels];
      std::fill(filled, start, 0.0F);
      filled = start + count * channels;
      source.read((first_pixel + columns.sources[place]) * channels, {start, filled});
    }
  }
  std::fill(filled, values.get() + height * row_tile_width(), 0.0F);
  return values;
}

SweptImages::Patches SweptImages::patches(Lines lines, const IndexMap::Phase& down,
                                          const IndexMap::Phase& across) const {
  Patches first_line;
  for (int64_t column = 0; column < columns.length(); ++column) {
    if (!columns.is_in(across, column)) continue;
    first_line.origins.push_back(columns.origins[column] * channels);
    first_line.pixels.push_back(column);
  }
  Patches all;
  all.origins.reserve((lines.end - lines.begin) * first_line.pixels.size());
  all.pixels.reserve(all.origins.capacity());
  for (int64_t line = lines.begin; line < lines.end; ++line) {
    if (!rows.is_in(down, line % rows.length())) continue;
    const int64_t start = (top_of(rows, line) - top_of(rows, lines.begin)) * row_tile_width();
    append_shifted(all.origins, first_line.origins, start);
    append_shifted(all.pixels, first_line.pixels, (line - lines.begin) * columns.length());
  }
  return all;
}

std::vector<int64_t> SweptImages::patch(const IndexMap::Phase& down, const IndexMap::Phase& across,
                                        int64_t depth) const {
  std::vector<int64_t> offsets;
  for (const IndexMap::Tap& row : down.taps) {
    for (const IndexMap::Tap& column : across.taps) {
      for (int64_t c = 0; c < depth; ++c)
        offsets.push_back(row.offset * row_tile_width() + column.offset * channels + c);
    }
  }
  return offsets;
}

}  // namespace mezzo
