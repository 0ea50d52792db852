#pragma once

#include "mezzo/framework/optim/groups.h"

namespace mezzo {

struct MuonOptions {
  float momentum = 0.95F;
  bool nesterov = true;
  int newton_schulz_steps = 5;
  // Before each update, scale the weights to a mean square norm of 1 for a row. Where a norm follows the layer, that
  // changes no output, and keeps the steps from shrinking as the weights grow.
  bool fixed_norm = false;
};

// Keller Jordan's Muon, as torch.optim.Muon has it: momentum, made nearly orthogonal, with decoupled weight decay and a
// rate times sqrt(max(1, rows / columns)). It takes matrices, and filters as a row for each output channel.
UpdateRule muon_rule(const MuonOptions& options = {});

}  // namespace mezzo
