#include <fmt/format.h>
#include "mezzo/tools/cli/commands/commands.h"

namespace mezzo {

void export_command(const Request& request, Console& console) {
  const std::string& out = request.run.out();
  const TrainedModel trained(request.checkpoint, RunConfig::parse(R"(device: "cpu")"), Wording::kCommandLine);
  trained.export_to(out);
  const ModelCard& card = trained.card();
  console.result({{"file", out}, {"model", card.model}, {"classes", card.classes}},
                 fmt::format("Wrote {}: {} with {} classes", out, card.model, card.classes.size()));
}

}  // namespace mezzo
