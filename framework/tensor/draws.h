#pragma once

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Random ops count their draws in device memory, so that a replayed graph draws afresh. A model has its own counter,
// which its optimizer sets from the step's number: that makes a resumed run, and a step that runs again for blame,
// draw the same values.

inline constexpr int kDrawBits = 20;
constexpr uint64_t first_draw_of(int64_t step, int64_t micro_batch = 0) {
  return (static_cast<uint64_t>(step) << 32) + (static_cast<uint64_t>(micro_batch) << kDrawBits);
}
constexpr uint64_t first_draw_of_next_batch(uint64_t draw) { return ((draw >> kDrawBits) + 1) << kDrawBits; }

struct DrawCounter {
  uint64_t next;
  uint64_t rank;  // each has masks of its own
};

inline Tensor new_draw_counter(Device device) { return Tensor::zeros({sizeof(DrawCounter)}, DType::kUInt8, device); }

// What a random op draws from.
struct Draws {
  uint64_t seed = 0;
  Tensor counter;
};

// Those of the model that is running, or else this thread's, which manual_seed() restarts.
Draws draws_on(Device device);

}  // namespace mezzo
