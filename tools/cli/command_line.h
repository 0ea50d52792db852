#pragma once

#include "mezzo/tools/cli/output/console.h"

namespace mezzo {

// Parses the arguments, runs the command, reports any error, and returns the exit code.
int run_command_line(int argc, const char* const* argv, Console& console);
// The same on the standard streams, for a process that does nothing else.
int run_program(int argc, const char* const* argv);

}  // namespace mezzo
