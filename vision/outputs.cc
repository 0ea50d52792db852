#include "mezzo/vision/outputs.h"

#include <array>

#include "mezzo/framework/data/folder_walk.h"
#include "mezzo/framework/io/checkpoint.h"
#include "mezzo/framework/runtime/util/files.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

// Eight bytes of length, of which the last is 0, and a JSON object.
bool starts_as_safetensors(const fs::path& file) {
  std::array<char, 9> start{};
  File::to_read(file).read(start.data(), start.size());
  return start[7] == 0 && start[8] == '{';
}

}  // namespace

void check_output(const fs::path& file, const std::vector<std::string>& inputs, OutputKind kind) {
  std::error_code missing;
  require(fs::is_directory(fs::absolute(file).parent_path(), missing), "{}: there is no such folder to write it in",
          file.string());
  require(!fs::is_directory(file, missing), "{}: that is a folder", file.string());
  if (!fs::is_regular_file(file, missing)) return;
  const auto refuse_if = [&](bool holds, std::string_view what) {
    require(!holds, "{}: that is {}; choose another name", file.string(), what);
  };
  for (const std::string& input : inputs) refuse_if(fs::equivalent(file, input, missing), "an input of this command");
  refuse_if(starts_as_image(file), "a picture");
  const fs::path name = fs::canonical(file).filename();
  refuse_if(name == "metrics.jsonl" || name == "config.textproto" || name.native().starts_with("events.out.tfevents"),
            "a file of a run");
  if (!starts_as_safetensors(file)) return;
  refuse_if(kind == OutputKind::kOther, "a checkpoint");
  const Checkpoint present = Checkpoint::load(file);
  refuse_if(present.has_optimizer(), "a run's checkpoint");
  refuse_if(!(kind == OutputKind::kFeatures ? present.tensors.contains("features")
                                            : present.metadata.contains("mezzo.format_version")),
            "another model's weights");
}

}  // namespace mezzo
