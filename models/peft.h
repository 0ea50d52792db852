#pragma once

#include "mezzo/models/lora/lora.h"

namespace mezzo {

// Writes the adapters into a folder, as PEFT's save_pretrained() does. A layer that has trained in full, such as a new
// head, is among its modules_to_save. `base_name` tells PEFT where the base is.
void save_lora(const Module& model, const std::filesystem::path& folder, const std::string& base_name = "");

// add_lora(), with the adapters of such a folder, or of "hf:OWNER/NAME". A setting that Mezzo lacks is refused by name.
void load_lora(Module& model, const std::string& source);

}  // namespace mezzo
