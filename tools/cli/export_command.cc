#include "mezzo/framework/runtime/files.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/tools/cli/onnx_export.h"
#include "mezzo/tools/cli/setup.h"

namespace mezzo {
namespace {

bool holds_a_run(const std::filesystem::path& path) try {
  return Checkpoint::load(path).has_optimizer();
} catch (const InvalidInput&) {
  return false;
}

}  // namespace

void export_command(const Request& request, Console& console) {
  const std::filesystem::path out = request.run.out();
  const bool to_onnx = out.extension() == ".onnx";
  require(to_onnx || out.extension() == ".safetensors", "--out {}: the name must end in .safetensors or .onnx",
          out.string());
  require(!holds_a_run(out), "--out {}: that is a run's checkpoint, and an export would lose its optimizer",
          out.string());

  Request on_cpu = request;
  on_cpu.run.set_device("cpu");
  const TrainedModel trained(on_cpu);
  if (to_onnx) {
    write_file(out, {onnx_of(*trained.model, trained.card)});
  } else {
    Checkpoint weights(*trained.model);
    attach(trained.card, weights);
    weights.save(out);
  }
  console.result(
      {{"file", out.string()}, {"model", trained.card.model}, {"classes", trained.card.classes}},
      fmt::format("Wrote {}: {} with {} classes", out.string(), trained.card.model, trained.card.classes.size()));
}

}  // namespace mezzo
