#pragma once

#include "mezzo/framework/optim/groups.h"

namespace mezzo {

struct MuonOptions {
  float momentum = 0.95F;
  bool nesterov = true;
  int newton_schulz_steps = 5;
};

// Keller Jordan's Muon, as torch.optim.Muon has it: momentum, made nearly orthogonal, with decoupled weight decay and a
// rate times sqrt(max(1, rows / columns)). It takes matrices, and filters as a row for each output channel.
UpdateRule muon_rule(const MuonOptions& options = {});

}  // namespace mezzo
