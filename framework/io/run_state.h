#pragma once

#include "mezzo/framework/amp/fp8.h"
#include "mezzo/framework/io/checkpoint.h"
#include "mezzo/framework/tensor/random.h"

namespace mezzo {

// What a checkpoint holds beside tensors of a parameter's shape.

// All that is not the model's lies under this, which no layer's name starts with.
inline constexpr std::string_view kRunPrefix = "run/";

struct Counters {
  StepStatus status;
  LossScaler scaler;
  RandomState random;
  Bookmark bookmark;
  uint64_t mask_seed = 0;
  uint64_t next_draw = 0;
  uint64_t next_thread_draw = 0;
};
void write_counters(Counters counters, Checkpoint& checkpoint);
Counters read_counters(const Checkpoint& checkpoint);

// Each parameter's rule and its count of updates. Reading throws InvalidInput if a rule is another, and returns the
// counts as the optimizer lays them out.
void write_updates(const Optimizer& optimizer, Checkpoint& checkpoint);
std::vector<int64_t> read_updates(const Optimizer& optimizer, const Checkpoint& checkpoint);

// The seed and the next draw of a model that has drawn, and that no optimizer trains.
void write_draws(const Module& model, Checkpoint& checkpoint);
std::optional<std::pair<uint64_t, uint64_t>> read_draws(const Checkpoint& checkpoint);

void write_promotions(const Module& model, Checkpoint& checkpoint);
std::vector<Promotion> read_promotions(const Checkpoint& checkpoint);
// In place of the model's own. Those for a layer that it has not are left out.
void apply_promotions(const std::vector<Promotion>& promotions, const Module& model);

// Of the sites that have run in FP8. Reading gives the model's whole table, in which the others are yet to be measured.
void write_fp8_scales(const Module& model, Checkpoint& checkpoint);
std::vector<Fp8Scale> read_fp8_scales(const Module& model, const Checkpoint& checkpoint);

StoredTensor stored_count(int64_t count);

}  // namespace mezzo
