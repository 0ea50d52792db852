#pragma once

#include "mezzo/models/pretrained.h"
#include "mezzo/vision/recipe.h"

namespace mezzo {

// What a checkpoint keeps of the run's config and the size of its data.
// `ranks` is how many the config's batch size was meant for.
std::map<std::string, std::string> metadata_of(const config::Run& run, const Dataset& data, int ranks);
// Nothing for a file of weights alone.
std::optional<config::Run> config_of(const Checkpoint& checkpoint);

// With the moving average in place of the weights, where the run kept one.
PretrainedWeights load_for_use(const std::string& source, const Notify& notify);

// Refuses ranks whose configs differ in more than where their files and devices are.
void require_same_config(const config::Run& run, const Group& group);

// The checkpoint's config under what is asked for now. Its device and its faults are not inherited.
config::Run continued_config(const Checkpoint& checkpoint, const config::Run& asked, Wording wording);

// Refuses a change that would lose the place in the data or the optimizer's moments, and describes any other.
std::string check_continuation(const Checkpoint& checkpoint, const config::Run& run, const Dataset& data,
                               Wording wording);

int ranks_of(const Checkpoint& checkpoint);
// Shares the images of a step that was planned for `first_ranks` out among the options' group.
void keep_images_per_step(TrainOptions& options, int first_ranks, const Notify& notify);

// If the config gives one.
void set_image_size(ModelCard& card, const config::Run& asked);
void warn_of_guessed_statistics(const PretrainedWeights& pretrained, const config::Run& run, const Notify& notify);

}  // namespace mezzo
