#pragma once

#include "mezzo/framework/data/loader.h"
#include "mezzo/framework/data/rand_augment.h"
#include "mezzo/framework/data/sampling.h"
#include "mezzo/framework/runtime/device/backend.h"

namespace mezzo {

// All that making a batch takes, on either device.
struct BatchTask {
  // What makes one place of the batch.
  struct Sources {
    int64_t slot;
    Draw own;
    Draw other;
    Blend blend;
  };

  MEZZO_PORTABLE Draw draw(int64_t slot) const { return draws != nullptr ? draws[slot] : sampling.draw(*cursor, slot); }
  MEZZO_PORTABLE int64_t opposite(int64_t slot) const { return sampling.batch_size - 1 - slot; }
  MEZZO_PORTABLE int64_t image_bytes() const { return int64_t{height} * width * channels; }

  MEZZO_PORTABLE Sources sources_of(int64_t slot) const {
    const uint64_t key = random_bits(random_bits(~sampling.seed, *cursor), sampling.shard.rank);
    return {slot, draw(slot), draw(opposite(slot)),
            draw_blend(augmentation.mixup, augmentation.cutmix, key, height, width)};
  }

  // Each edit writes a copy of its own.
  MEZZO_PORTABLE uint8_t* after_edit(int number, int64_t slot) const {
    return with_op + (slot * RandAugmentOp::kPerImage + number) * image_bytes();
  }
  MEZZO_PORTABLE RandAugmentPass rand_augment_pass(const Draw& from, int64_t slot, int number) const {
    return {RandAugmentOp::draw(from.key, number, augmentation.randaugment),
            number == 0 ? pixels + from.image * image_bytes() : after_edit(number - 1, slot),
            after_edit(number, slot),
            height,
            width,
            channels};
  }

  // Null for what is shifted in from outside.
  MEZZO_PORTABLE const uint8_t* pixel_of(const Draw& from, int64_t slot, int row, int column) const {
    int h = row + from.down;
    int w = (from.mirrored ? width - 1 - column : column) + from.right;
    if (augmentation.reflects_shifts) {
      h = reflected(h, height);
      w = reflected(w, width);
    }
    if (from.image < 0 || h < 0 || h >= height || w < 0 || w >= width) return nullptr;
    return (with_op != nullptr ? after_edit(RandAugmentOp::kPerImage - 1, slot) : pixels + from.image * image_bytes()) +
           (int64_t{h} * width + w) * channels;
  }

  // What comes from outside is the mean, which normalises to 0.
  MEZZO_PORTABLE void write_pixel(const Sources& from, int row, int column) const {
    const float share = from.blend.own_share_at(row, column);
    const uint8_t* own = pixel_of(from.own, from.slot, row, column);
    const uint8_t* other = share < 1 ? pixel_of(from.other, opposite(from.slot), row, column) : nullptr;
    float* out = out_images + ((from.slot * height + row) * width + column) * channels;
    for (int c = 0; c < channels; ++c) {
      const auto centred = [&](const uint8_t* pixel) {
        return pixel != nullptr ? static_cast<float>(pixel[c]) - statistics[c] : 0;
      };
      out[c] = (share * centred(own) + (1 - share) * centred(other)) / statistics[channels + c];
    }
  }

  MEZZO_PORTABLE int32_t label_of(const Draw& from) const { return from.image < 0 ? -1 : labels[from.image]; }

  MEZZO_PORTABLE void write_target(const Sources& from, int64_t index) const {
    const auto has_class = [&](int32_t label) {
      return label >= 0 && (label_sets != nullptr ? label_sets[label * classes + index] != 0 : label == index);
    };
    const float share = from.blend.own_share;
    out_targets[from.slot * classes + index] =
        (has_class(label_of(from.own)) ? share : 0) + (has_class(label_of(from.other)) ? 1 - share : 0);
  }

  Sampling sampling;
  Augmentation augmentation;
  int height;
  int width;
  int channels;
  const float* statistics;
  int64_t* cursor;
  float* out_images;
  // Either labels, or a target for each of `classes`.
  int32_t* out_labels;
  float* out_targets;
  int64_t classes;
  const uint8_t* label_sets;  // [sets, classes], if labels stand for sets
  uint8_t* with_op;           // null without RandAugment
  // The whole set; or one batch of a set that streams, with the draws that the host made for it.
  const uint8_t* pixels;
  const int32_t* labels;
  const Draw* draws;
};

// Makes the batch at the cursor, and moves the cursor on.
void make_batch(Cpu, const BatchTask& task);
void make_batch(Cuda, const BatchTask& task);

}  // namespace mezzo
