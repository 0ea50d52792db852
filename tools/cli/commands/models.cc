#include <fmt/format.h>
#include "mezzo/tools/cli/commands/commands.h"
#include "mezzo/vision/recipe.h"

namespace mezzo {

void models_command(const CliRequest&, Console& console) {
  console.heading(fmt::format("{:<20} {:>12} {:>11}", "Model", "Parameters", "Image size"));
  for (const std::string& name : model_names()) {
    const ModelEntry& entry = model_entry(name);
    const int64_t parameters =
        entry.parameters > 0 ? entry.parameters : build_blank(usual_card(name, entry.image_size))->parameter_count();
    console.result({{"name", name}, {"parameters", parameters}, {"image_size", entry.image_size}},
                   fmt::format("{:<20} {:>12} {:>11}", name, parameters,
                               entry.context > 0 ? "-" : std::to_string(entry.image_size)));
  }
}

}  // namespace mezzo
