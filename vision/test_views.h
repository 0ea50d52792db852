#pragma once

#include "mezzo/framework/train/evaluate.h"
#include "mezzo/vision/run_config.pb.h"

namespace mezzo {

// Test-time augmentation: a model's logits, averaged over those views of each image. Empty for a single view.
Answering averaged_over(config::Views::Kind views);

}  // namespace mezzo
