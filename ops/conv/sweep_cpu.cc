#include <algorithm>

#include "mezzo/ops/conv/sweep.h"

namespace mezzo {
namespace {

// Takes origins that count in the source, and makes them count in its copy.
Sweep with_copy(Sweep sweep, int64_t filter, int64_t together) {
  together = std::min(std::max<int64_t>(together, 2), sweep.length());
  const int64_t start = sweep.origins.front();
  if (sweep.origins[together - 1] + sweep.reach - start <= together * filter) {
    for (int64_t at = start; at < sweep.origins.back() + sweep.reach; ++at) sweep.sources.push_back(at);
    for (int64_t& origin : sweep.origins) origin -= start;
    return sweep;
  }
  sweep.sources.resize(sweep.length() * filter);
  for (Sweep::Phase& phase : sweep.phases) {
    for (Sweep::Tap& tap : phase.taps) {
      for (int64_t i = 0; i < sweep.length(); ++i)
        sweep.sources[i * filter + tap.index] = sweep.origins[i] + tap.offset;
      tap.offset = tap.index;
    }
  }
  sweep.origins = evenly_spaced(sweep.length(), filter);
  sweep.reach = filter;
  return sweep;
}

// The copies of the images lie one below another.
int64_t top_of(const Sweep& rows, int64_t line) {
  return line / rows.length() * std::ssize(rows.sources) + rows.origins[line % rows.length()];
}

struct Stretch {
  int64_t place;
  int64_t count;
};

// The parts of a copy that can each be read in one go.
std::vector<Stretch> stretches_of(const Sweep& sweep) {
  std::vector<Stretch> stretches;
  for (int64_t place = 0; place < std::ssize(sweep.sources); ++place) {
    if (sweep.is_padding(place)) continue;
    if (place == 0 || sweep.is_padding(place - 1) || sweep.sources[place - 1] + 1 != sweep.sources[place])
      stretches.push_back({place, 0});
    ++stretches.back().count;
  }
  return stretches;
}

void append_shifted(std::vector<int64_t>& all, const std::vector<int64_t>& more, int64_t shift) {
  std::ranges::transform(more, all.insert(all.end(), more.begin(), more.end()), [=](int64_t at) { return at + shift; });
}

}  // namespace

Sweep Sweep::forward(const ConvAxis& axis, int64_t together) {
  Sweep sweep{axis.length, axis.reach()};
  sweep.phases.resize(1);
  for (int64_t i = 0; i < axis.filter; ++i) sweep.phases[0].taps.push_back({i, i * axis.dilation});
  for (int64_t i = 0; i < axis.out_length(); ++i) sweep.origins.push_back(i * axis.stride - axis.padding);
  return with_copy(std::move(sweep), axis.filter, together);
}

Sweep Sweep::backward(const ConvAxis& axis, int64_t together) {
  const int64_t before = (axis.reach() - 1) / axis.stride;
  Sweep sweep{axis.out_length(), before + 1, axis.padding, axis.stride};
  for (int64_t i = 0; i < axis.filter; ++i) {
    const int64_t remainder = i * axis.dilation % axis.stride;
    auto phase = std::ranges::find(sweep.phases, remainder, &Phase::remainder);
    if (phase == sweep.phases.end()) phase = sweep.phases.insert(phase, {remainder});
    phase->taps.push_back({i, before - i * axis.dilation / axis.stride});
  }
  for (int64_t i = 0; i < axis.length; ++i) sweep.origins.push_back((i + axis.padding) / axis.stride - before);
  return with_copy(std::move(sweep), axis.filter, together);
}

std::unique_ptr<float[]> SweptImages::band(Lines lines) const {
  const int64_t top = top_of(rows, lines.begin);
  const int64_t height = top_of(rows, lines.end - 1) + rows.reach - top;
  const std::vector<Stretch> stretches = stretches_of(columns);
  auto values = std::make_unique_for_overwrite<float[]>(height * band_width());
  float* filled = values.get();
  for (int64_t row = 0; row < height; ++row) {
    const auto [image, inside] = std::div(top + row, std::ssize(rows.sources));
    if (rows.is_padding(inside)) continue;
    const int64_t first_pixel = (image * rows.source_length + rows.sources[inside]) * columns.source_length;
    for (const auto [place, count] : stretches) {
      float* start = &values[row * band_width() + place * channels];
      std::fill(filled, start, 0.0F);
      filled = start + count * channels;
      source.read((first_pixel + columns.sources[place]) * channels, {start, filled});
    }
  }
  std::fill(filled, values.get() + height * band_width(), 0.0F);
  return values;
}

SweptImages::Patches SweptImages::patches(Lines lines, const Sweep::Phase& down, const Sweep::Phase& across) const {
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
    const int64_t start = (top_of(rows, line) - top_of(rows, lines.begin)) * band_width();
    append_shifted(all.origins, first_line.origins, start);
    append_shifted(all.pixels, first_line.pixels, (line - lines.begin) * columns.length());
  }
  return all;
}

std::vector<int64_t> SweptImages::patch(const Sweep::Phase& down, const Sweep::Phase& across, int64_t depth) const {
  std::vector<int64_t> offsets;
  for (const Sweep::Tap& row : down.taps) {
    for (const Sweep::Tap& column : across.taps) {
      for (int64_t c = 0; c < depth; ++c) offsets.push_back(row.offset * band_width() + column.offset * channels + c);
    }
  }
  return offsets;
}

}  // namespace mezzo
