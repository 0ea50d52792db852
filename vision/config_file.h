#pragma once

#include <filesystem>

#include "mezzo/vision/run_config.h"
#include "mezzo/vision/run_config.pb.h"

namespace mezzo {

struct RunConfig::Fields {
  config::Run run;
};

// These throw InvalidInput with the source, line and cause.
config::Run read_config(const std::filesystem::path& path);
config::Run parse_config(const std::string& text, const std::string& source);

// With the fields that `by` has. Its overrides, faults and groups are added.
config::Run overridden(config::Run run, const config::Run& by);

// Without `out`, and with every default written in, so that it means the same whatever later defaults are.
config::Run spelled_out(config::Run run);
std::string config_text(const config::Run& run);

}  // namespace mezzo
