#pragma once

#include <set>

#include "mezzo/framework/io/checkpoint.h"

namespace mezzo {

// A *base* is the weights that adapters train on top of. They have a file of their own, so a run's checkpoint holds
// only a checksum of each one that is still as it was.

// Takes the module's present parameters for a base.
void mark_as_base(Module& module);

// Those that are frozen and unchanged, each with its checksum.
std::map<std::string, uint64_t> unchanged_base(const Module& model);

// Both return the names of the parameters that the checkpoint leaves out. The second throws InvalidInput if the model
// has other values for one.
std::set<std::string> write_base(const Module& model, Checkpoint& into);
std::set<std::string> check_base(const Module& model, const Checkpoint& checkpoint);

}  // namespace mezzo
