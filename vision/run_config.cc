#include "mezzo/vision/run_config.h"

#include "mezzo/vision/config_file.h"

namespace mezzo {

RunConfig::RunConfig() : RunConfig(Fields()) {}
RunConfig::RunConfig(Fields fields) : fields_(std::make_shared<Fields>(std::move(fields))) {}

RunConfig RunConfig::parse(const std::string& text) { return RunConfig({parse_config(text, "the config")}); }
RunConfig RunConfig::read(const std::filesystem::path& path) { return RunConfig({read_config(path)}); }

std::string RunConfig::text() const { return config_text(fields_->run); }

}  // namespace mezzo
