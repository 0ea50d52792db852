#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/tools/cli/commands/commands.h"

namespace mezzo {

void export_command(const CliRequest& request, Console& console) {
  if (request.run.has_precision() && request.run.precision() != config::Run::fp32)
    return convert_command(request, console);
  require(request.inputs.empty() && !request.run.has_data() && !request.tolerance,
          "--inputs, --data and --tolerance are for --precision fp16 or bf16");
  const std::string& out = request.run.out();
  config::Run changes = request.run;
  changes.set_device("cpu");
  const TrainedModel trained(request.checkpoint, RunConfig({changes}), Wording::kCommandLine, console.notifier());
  trained.export_to(out);
  const ModelCard& card = trained.card();
  Record record{
      {"file", out}, {"model", card.model}, {"classes", card.classes}, {"preprocessing", card.preprocessing()}};
  console.notice("Its images: " + card.preprocessing());
  if (out.ends_with(".safetensors")) {
    const auto [python, differences] = trained.counterpart();
    record.insert(record.end(), {{"python", python}, {"differences", differences}});
    if (card.graph) {
      console.notice(
          differences.empty()
              ? fmt::format("It loads with strict=True into the model that {} came from, built for {} classes",
                            card.model, card.classes.size())
              : fmt::format("It is not all of the model that {} came from: {}", card.model,
                            fmt::join(differences, "; ")));
    } else if (!differences.empty())
      console.notice(fmt::format("It differs from timm's and torchvision's usual {}: {}", card.model,
                                 fmt::join(differences, "; ")));
    if (!card.graph)
      console.notice(
          python.empty()
              ? fmt::format("Neither timm nor torchvision has {}; an export to ONNX needs no code", card.model)
              : "It loads with strict=True into: " + python);
  }
  console.result(record, fmt::format("Wrote {}: {} with {} classes", out, card.model, card.classes.size()));
}

}  // namespace mezzo
