#pragma once

#include <cmath>
#include <numbers>

#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/tensor/op_node.h"

namespace mezzo {

// Random ops count their draws in device memory, so that a replayed graph draws afresh. Each model has a counter, and
// each thread one for the ops outside models. Decisions move them on, and checkpoints keep them: that makes a resumed
// run, and a step that runs again for blame, draw the same values.

inline constexpr int kDrawBits = 20;
constexpr uint64_t first_draw_of(int64_t step) { return static_cast<uint64_t>(step) << 32; }
constexpr uint64_t first_draw_of_next_batch(uint64_t draw) { return ((draw >> kDrawBits) + 1) << kDrawBits; }

struct DrawCounter {
  // A step that a paused optimizer ignores is void.
  constexpr void end_step(bool is_void, uint64_t least = 0) {
    if (!is_void) of_last_step = std::exchange(of_this_step, next > least ? next : least);
    next = of_this_step;
  }

  uint64_t next;
  // Their first draws.
  uint64_t of_this_step;
  uint64_t of_last_step;
};

// What a random op draws from.
struct Draws {
  static Draws on(Device device, uint64_t seed) {
    return {seed, Tensor::zeros({sizeof(DrawCounter)}, DType::kUInt8, device)};
  }

  // These wait for the device.
  DrawCounter read() const;
  // A step begins at that draw.
  void seek(uint64_t draw) const;
  // To the start of a micro-batch of the last step.
  void rewind(int64_t micro_batch = 0) const;

  uint64_t seed = 0;
  Tensor counter;
  mutable bool is_used = false;
};

// Those of the model that is running, or else this thread's.
const Draws& draws_on(Device device);
// manual_seed() restarts them.
const Draws& thread_draws(Device device);
// Each rank draws values of its own.
void set_rank_of_draws(int rank);

// The key of one op's random values, in the device's memory.
Tensor next_draw_key(Device device);
// Of a node that draws. The number is its own: a probability, or a limit.
Attributes attributes_of_draw(float number, Device device);

struct KeyPass {
  constexpr void at(int64_t) const { *key = random_bits(seed, counter->next++); }

  uint64_t seed;
  DrawCounter* counter;
  uint64_t* key;
  int64_t size = 1;
};

// In [0, 1), from the low 24 bits.
constexpr float uniform_of(uint64_t bits) { return static_cast<float>(bits & 0xFFFFFF) * 0x1p-24F; }
// The two factors of the Box-Muller transform.
MEZZO_PORTABLE float normal_radius_of(uint64_t bits) { return sqrtf(-2 * logf(1 - uniform_of(bits))); }
MEZZO_PORTABLE float normal_cosine_of(uint64_t bits) {
  return cosf(2 * std::numbers::pi_v<float> * uniform_of(bits >> 32));
}

struct RandomPass {
  enum class Kind : uint8_t { kUniform, kNormal, kInteger };

  MEZZO_PORTABLE void at(int64_t i) const {
    const uint64_t bits = random_bits(*key, i);
    if (kind == Kind::kInteger) {
      static_cast<int32_t*>(out)[i] =
          static_cast<int32_t>(low + static_cast<int64_t>((bits >> 32) * (high - low) >> 32));
    } else {
      static_cast<float*>(out)[i] =
          kind == Kind::kUniform ? uniform_of(bits) : normal_radius_of(bits) * normal_cosine_of(bits);
    }
  }

  Kind kind;
  int64_t low;
  int64_t high;
  const uint64_t* key;
  void* out;
  int64_t size;
};

}  // namespace mezzo
