// How the CPU's convolutions walk over their images.

#pragma once

#include "mezzo/ops/conv/kernels.h"
#include "mezzo/ops/matmul/panel.h"

namespace mezzo {

// How the positions of a result read a copy of the source, along one axis. The copy is the padded source or, where a
// stride or a dilation would pass over most of that, the taps of each position side by side.
struct IndexMap {
  struct Tap {
    int64_t index;   // in the filter
    int64_t offset;  // from a position's origin
  };
  // In the input gradient of a strided convolution, neighbours meet different taps. A phase meets the same ones.
  struct Phase {
    int64_t remainder;
    std::vector<Tap> taps;
  };

  // `together` is how many positions are read from one copy.
  static IndexMap forward(const ConvAxis& axis, int64_t together);
  static IndexMap backward(const ConvAxis& axis, int64_t together);

  int64_t length() const { return std::ssize(origins); }
  bool is_in(const Phase& phase, int64_t position) const { return (position + shift) % period == phase.remainder; }
  bool is_padding(int64_t place) const { return sources[place] < 0 || sources[place] >= source_length; }

  int64_t source_length;
  int64_t reach;
  int64_t shift = 0;
  int64_t period = 1;
  std::vector<Phase> phases;
  std::vector<int64_t> origins;  // of each position, in the copy
  std::vector<int64_t> sources;  // of each place in the copy
};

// A range of a result's lines, which are counted through all images of the batch.
struct Lines {
  int64_t begin;
  int64_t end;
};

// A batch of images under an index map of each axis.
struct SweptImages {
  // The part of the images' copy that some lines read, as floats.
  std::unique_ptr<float[]> row_tile(Lines lines) const;

  // Where the patches of one phase begin in that row tile, and the numbers of their pixels within those lines.
  struct Patches {
    std::vector<int64_t> origins;
    std::vector<int64_t> pixels;
  };
  Patches patches(Lines lines, const IndexMap::Phase& down, const IndexMap::Phase& across) const;

  // The offsets within one patch: for each tap, so many channels.
  std::vector<int64_t> patch(const IndexMap::Phase& down, const IndexMap::Phase& across, int64_t depth) const;

  int64_t row_tile_width() const { return std::ssize(columns.sources) * channels; }

  Elements source;
  int64_t channels;
  IndexMap rows;
  IndexMap columns;
};

}  // namespace mezzo
