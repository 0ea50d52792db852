// Convolution as GEMMs over patches, which are read in place from a row tile of the images that fits the cache.

#include <algorithm>

#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/ops/conv/cpu/index_map.h"

namespace mezzo {
namespace {

// Enough pixels to repay reading the weights, and few enough to stay in the second-level cache.
int64_t lines_in_row_tile(const ConvGeometry& geometry, int64_t line_length) {
  const int64_t channels = std::max(geometry.in_channels, geometry.out_channels);
  return ceil_div(std::clamp<int64_t>((1 << 15) / channels, 192, 1024), line_length);
}

// The channels of a result that one panel gives. All are of one group.
struct ChannelRange {
  int64_t group;
  int64_t first;
  int64_t count;
};

std::vector<ChannelRange> channel_ranges(int64_t channels, int64_t groups) {
  const int64_t each = channels / groups;
  std::vector<ChannelRange> ranges;
  for (int64_t group = 0; group < groups; ++group) {
    for (int64_t at = 0; at < each; at += Panel::kMostColumns)
      ranges.push_back({group, group * each + at, std::min(Panel::kMostColumns, each - at)});
  }
  return ranges;
}

SweptImages swept_input(const ConvTask& task) {
  const ConvGeometry& of = task.geometry;
  const int64_t width = of.columns.out_length();
  return {Elements(task.x), of.in_channels, IndexMap::forward(of.rows, lines_in_row_tile(of, width)),
          IndexMap::forward(of.columns, width)};
}

SweptImages swept_gradient(const ConvTask& task) {
  const ConvGeometry& of = task.geometry;
  const int64_t width = of.columns.length;
  return {Elements(task.dy), of.out_channels, IndexMap::backward(of.rows, lines_in_row_tile(of, width)),
          IndexMap::backward(of.columns, width)};
}

// The pixels that meet the same taps, with the weights of those taps for each range of channels.
struct PhaseWeights {
  const IndexMap::Phase& down;
  const IndexMap::Phase& across;
  std::vector<int64_t> patch;
  std::vector<Panel> panels;
};

std::vector<Panel> weight_panels(const ConvTask& task, const IndexMap::Phase& down, const IndexMap::Phase& across,
                                 const std::vector<ChannelRange>& ranges) {
  const ConvGeometry& of = task.geometry;
  const Elements weight(task.weight);
  const int64_t size = of.patch_size();
  const int64_t depth = of.in_channels / of.groups;
  const int64_t filters = of.out_channels / of.groups;
  std::vector<int64_t> terms;
  for (const IndexMap::Tap& row : down.taps) {
    for (const IndexMap::Tap& column : across.taps) {
      for (int64_t filter = 0; filter < filters; ++filter)
        terms.push_back(filter * size + (row.index * of.columns.filter + column.index) * depth);
    }
  }
  std::vector<Panel> panels(ranges.size());
  parallel_for(std::ssize(ranges), 1, [&](int64_t i, int64_t) {
    const auto [group, first, count] = ranges[i];
    panels[i] = task.pass == ConvPass::kForward
                    ? Panel::of_columns(weight, first * size, size, count)
                    : Panel::of_rows(weight, group * filters * size + first % depth, terms, count);
  });
  return panels;
}

// The forward pass, or the dgrad.
void filter_images(const ConvTask& task, const SweptImages& images, const Tensor& result) {
  const Elements out(result);
  const int64_t channels = result.size(-1);
  const int64_t depth = images.channels / task.geometry.groups;
  const std::vector<ChannelRange> ranges = channel_ranges(channels, task.geometry.groups);
  std::vector<PhaseWeights> phases;
  for (const IndexMap::Phase& down : images.rows.phases) {
    for (const IndexMap::Phase& across : images.columns.phases)
      phases.push_back({down, across, images.patch(down, across, depth), weight_panels(task, down, across, ranges)});
  }
  const int64_t line_size = images.columns.length() * channels;
  const int64_t grain = lines_in_row_tile(task.geometry, images.columns.length());
  parallel_for(task.geometry.batch * images.rows.length(), grain, [&](int64_t begin, int64_t end) {
    const std::unique_ptr<float[]> row_tile = images.row_tile({begin, end});
    std::vector<float> values((end - begin) * line_size);
    for (const auto& [down, across, patch, panels] : phases) {
      auto [origins, places] = images.patches({begin, end}, down, across);
      for (int64_t& place : places) place *= channels;
      for (size_t i = 0; i < ranges.size(); ++i)
        mma_sync({&row_tile[ranges[i].group * depth], origins, patch}, panels[i], {&values[ranges[i].first], places});
    }
    out.write(begin * line_size, values);
  });
}

// Each range of filters is summed over slices of the batch. They are as few as keep many threads busy, and do not
// depend on how many there are, so that neither does the gradient.
void sum_weight_gradient(const ConvTask& task, const Tensor& result) {
  constexpr int64_t kTasks = 16;
  const ConvGeometry& of = task.geometry;
  const SweptImages images = swept_input(task);
  const IndexMap::Phase& down = images.rows.phases[0];
  const IndexMap::Phase& across = images.columns.phases[0];
  const Elements dy(task.dy);
  const Elements out(result);
  const int64_t size = of.patch_size();
  const int64_t depth = of.in_channels / of.groups;
  const std::vector<int64_t> patch = images.patch(down, across, depth);
  const std::vector<ChannelRange> ranges = channel_ranges(of.out_channels, of.groups);
  const int64_t lines = of.batch * images.rows.length();
  const int64_t grain = lines_in_row_tile(of, images.columns.length());
  const int64_t slice_lines = round_up(ceil_div(lines, ceil_div(kTasks, std::ssize(ranges))), grain);
  const int64_t slices = ceil_div(lines, slice_lines);

  std::vector<std::vector<float>> sums(ranges.size() * slices);  // each [size, filters of its range]
  parallel_for(std::ssize(sums), 1, [&](int64_t part, int64_t) {
    const auto [group, first, count] = ranges[part / slices];
    const std::vector<int64_t> rows = evenly_spaced(size, count);
    sums[part].resize(size * count);
    const int64_t end = std::min(lines, (part % slices + 1) * slice_lines);
    for (int64_t line = part % slices * slice_lines; line < end; line += grain) {
      const Lines some{line, std::min(line + grain, end)};
      const std::unique_ptr<float[]> row_tile = images.row_tile(some);
      auto [origins, places] = images.patches(some, down, across);
      for (int64_t& place : places) place *= of.out_channels;
      const Panel gradient =
          Panel::of_rows(dy, line * images.columns.length() * of.out_channels + first, places, count);
      mma_sync({&row_tile[group * depth], patch, origins}, gradient, {sums[part].data(), rows});
    }
  });

  constexpr int64_t kTapsAtOnce = 128;
  const int64_t pieces = ceil_div(size, kTapsAtOnce);
  parallel_for(std::ssize(ranges) * pieces, 1, [&](int64_t piece, int64_t) {
    const auto [group, first, count] = ranges[piece / pieces];
    const int64_t start = piece % pieces * kTapsAtOnce;
    std::vector<float> filter(std::min(kTapsAtOnce, size - start));
    std::vector<float> totals(filter.size() * count);
    for (const std::vector<float>& slice : std::span(sums).subspan(piece / pieces * slices, slices))
      std::transform(totals.begin(), totals.end(), &slice[start * count], totals.begin(), std::plus());
    for (int64_t j = 0; j < count; ++j) {
      for (size_t i = 0; i < filter.size(); ++i) filter[i] = totals[i * count + j];
      out.write((first + j) * size + start, filter);
    }
  });
}

}  // namespace

WithSums convolve(Cpu cpu, const ConvTask& task) {
  if (task.with_sums) return convolve_then_sum(cpu, task);
  const Tensor result = task.new_result().values;
  if (const ConvGeometry& of = task.geometry; of.groups == of.in_channels && of.groups == of.out_channels) {
    convolve_depthwise(cpu, task, result);
  } else if (task.pass == ConvPass::kWeightGradient) {
    sum_weight_gradient(task, result);
  } else {
    filter_images(task, task.pass == ConvPass::kForward ? swept_input(task) : swept_gradient(task), result);
  }
  return {result};
}

}  // namespace mezzo
