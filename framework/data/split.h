#pragma once

#include "mezzo/framework/data/readers.h"

namespace mezzo {

// Into training and validation images. The data's own split holds, then that of the options' record, and of the rest
// about a tenth of each class is held out. The images have their fingerprints.
Dataset split(Listing listing, const DatasetOptions& options);

}  // namespace mezzo
