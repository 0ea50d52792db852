#pragma once

#include "mezzo/framework/distributed/group.h"
#include "mezzo/framework/runtime/portable.h"

namespace mezzo {

// A seeded permutation of [0, count) that needs no table: a Feistel network, repeated until it lands in range.
constexpr int64_t permuted(int64_t index, int64_t count, uint64_t key) {
  int half_bits = 1;
  while ((int64_t{1} << (2 * half_bits)) < count) ++half_bits;
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  auto value = static_cast<uint64_t>(index);
  do {
    for (uint64_t round = 0; round < 6; ++round) {
      const uint64_t low = value & mask;
      value = low << half_bits | (((value >> half_bits) ^ random_bits(key, low * 8 + round)) & mask);
    }
  } while (value >= static_cast<uint64_t>(count));
  return static_cast<int64_t>(value);
}

// What goes into one place of a batch.
struct Draw {
  int64_t image;  // -1 past the end of the set
  uint64_t key;   // of its crop and its edits
  int down;
  int right;
  bool mirrored;
};

// The order of the images and their augmentation, as a function of seed, epoch and image.
struct Sampling {
  static constexpr int kMaxShift = 4;

  // Ranks take batches in turn, so together they see what one rank would with all their batches as one.
  constexpr int64_t batches_per_epoch() const {
    const int64_t round = batch_size * shard.ranks;
    return shuffle ? count / round : ceil_div(count - shard.rank * batch_size, round);
  }
  constexpr int64_t first_place_of(int64_t batch) const {
    return (batch % batches_per_epoch() * shard.ranks + shard.rank) * batch_size;
  }

  // `batch` counts from the start of the first epoch.
  constexpr Draw draw(int64_t batch, int64_t slot) const {
    const int64_t place = first_place_of(batch) + slot;
    const uint64_t key = random_bits(seed, batch / batches_per_epoch());
    if (place >= count) return {.image = -1};
    const int64_t image = shuffle ? permuted(place, count, key) : place;
    const uint64_t bits = random_bits(~key, image);
    if (!augment) return {image, bits};
    const auto shift = [](uint64_t field) {
      return static_cast<int>((field & 0xFFFFFF) % (2 * kMaxShift + 1)) - kMaxShift;
    };
    return {image, bits, shift(bits), shift(bits >> 24), bits >> 63 != 0};
  }

  int64_t count;
  int64_t batch_size;
  uint64_t seed;
  bool shuffle;
  bool augment;
  Shard shard;
};

}  // namespace mezzo
