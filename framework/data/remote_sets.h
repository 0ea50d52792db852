#pragma once

#include <string_view>

#include "mezzo/framework/data/dataset.h"

namespace mezzo {

// A public data set, with the checksums that are published for it.
struct RemoteSet {
  struct Part {
    std::string file;
    std::string md5;
  };

  std::string name;
  std::string site;
  std::vector<Part> parts;
};

// Null if no set has that name.
const RemoteSet* find_remote_set(std::string_view name);
std::string remote_set_names();

// The set's folder in the user's cache, which appears whole or not at all. $MEZZO_DATA_MIRROR/NAME replaces its site.
std::filesystem::path fetch(const RemoteSet& set, const DatasetOptions& options = {});

}  // namespace mezzo
