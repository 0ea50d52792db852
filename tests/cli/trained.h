#pragma once

#include "mezzo/tests/cli/invoke.h"
#include "mezzo/tests/cli/photos.h"
#include "mezzo/tests/support/devices.h"

namespace mezzo {

class Trained : public OnDevice {
 protected:
  Invocation on_device(std::vector<std::string> arguments) const {
    arguments.insert(arguments.end(), {"--json", "--device", device.name()});
    return invoke(arguments);
  }
  nlohmann::json learn_colours() const {
    return on_device({"train", "--data", photos, "--model", "resnet8", "--image-size", "4", "--batch-size", "9",
                      "--max-steps", "45", "--lr", "0.05", "--out", folder.path("run")})
        .last_json();
  }

  ScratchFolder folder;
  std::string photos = write_photos(folder, "photos", {"red", "green", "blue"}, 10);
  std::string checkpoint = folder.path("run/last.safetensors");
};

}  // namespace mezzo
