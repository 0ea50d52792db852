#pragma once

#include <map>

#include "mezzo/framework/amp/precision.h"

namespace mezzo {

struct Fp8Scales;

// What the policy sets for the op; nothing if it follows its inputs.
std::pair<std::optional<Precision>, SiteReason> precision_by(const PrecisionPolicy* policy, const OpPrecision& row);

// One layer's precision: what was asked for, and each op's site.
struct LayerSites {
  Site& site_of(std::string_view op) {
    const auto found = sites.find(op);
    return found != sites.end() ? found->second : sites.emplace(op, Site{path, std::string(op)}).first->second;
  }

  std::string path;
  PrecisionPolicy policy;
  std::map<std::string, Site, std::less<>> sites;
  // The whole model's, and this layer's place among its layers.
  std::shared_ptr<Fp8Scales> fp8;
  int64_t place = 0;
};

}  // namespace mezzo
