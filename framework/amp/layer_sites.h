#pragma once

#include <map>

#include "mezzo/framework/amp/precision.h"

namespace mezzo {

// One layer's precision: what was asked for, and each op's site.
struct LayerSites {
  Site& site_of(std::string_view op) {
    const auto found = sites.find(op);
    return found != sites.end() ? found->second : sites.emplace(op, Site{path, std::string(op)}).first->second;
  }

  std::string path;
  PrecisionPolicy policy;
  std::map<std::string, Site, std::less<>> sites;
};

}  // namespace mezzo
