#pragma once

#include "mezzo/tools/cli/output/console.h"

namespace mezzo {

std::string cost_of(const NodeNumerics& node);

// A row for each node at risk, and the verdict.
std::string numerics_table(const OnnxNumerics& numerics);

// A JSON line for each node; returns the fields of the line that sums them up.
Record log_numerics(const OnnxNumerics& numerics, Console& console);

// One self-contained page: the range along the network, the nodes at risk, and then all.
std::string numerics_page(const OnnxNumerics& numerics, std::string_view title);

}  // namespace mezzo
