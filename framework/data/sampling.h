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

// Where a position lands when an axis of that size goes on as its own reflection. The edge is not repeated.
constexpr int reflected(int position, int size) {
  if (position >= 0 && position < size) return position;
  const int period = 2 * (size - 1);
  const int place = period == 0 ? 0 : (position < 0 ? -position : position) % period;
  return place < size ? place : period - place;
}

// What goes into one place of a batch.
struct Draw {
  int64_t image;  // -1 past the end of the set
  uint64_t key;   // of its crop and its edits
  int down;
  int right;
  bool mirrored;
};

// A set as it would be if each class were repeated up to the size of the largest.
struct Balance {
  constexpr int64_t count() const { return classes * largest; }
  // `key` decides which images fill a class's last, partial round.
  constexpr int64_t image_at(int64_t place, uint64_t key) const {
    const int32_t* bounds = table + place % classes;
    return table[bounds[0] + (place / classes + (key >> 32)) % (bounds[1] - bounds[0])];
  }

  int64_t classes = 0;  // that have images; 0 for no balancing
  int64_t largest = 0;
  // Where in the table each class's images start and the last one's end, and then those images.
  const int32_t* table = nullptr;
};

// The order of the images and their augmentation, as a function of seed, epoch and image.
struct Sampling {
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
    const int64_t drawn = shuffle ? permuted(place, balance.classes > 0 ? balance.count() : count, key) : place;
    const int64_t image = balance.classes > 0 ? balance.image_at(drawn, key) : drawn;
    const uint64_t bits = random_bits(~key, drawn);
    if (!augment) return {image, bits};
    const int down = static_cast<int>((bits & 0xFFFFFF) % (2 * max_shift + 1)) - max_shift;
    const int right = static_cast<int>((bits >> 24 & 0xFFFFFF) % (2 * max_shift + 1)) - max_shift;
    const uint64_t turns = alternates_mirroring ? random_bits(~seed, ~image) + batch / batches_per_epoch() : bits >> 63;
    return {image, bits, down, right, mirrors && turns % 2 != 0};
  }

  int64_t count;
  int64_t batch_size;
  uint64_t seed;
  bool shuffle;
  bool augment;
  Shard shard;
  int max_shift = 0;
  bool alternates_mirroring = false;
  bool mirrors = true;
  Balance balance;
};

}  // namespace mezzo
