#pragma once

#include "mezzo/tools/cli/console.h"
#include "mezzo/tools/cli/run_config.pb.h"

namespace mezzo {

// What the flags say.
struct Request {
  config::Run run;  // the config file, overridden by flags
  bool explain = false;
  bool fuse = true;
  std::string html;
};

void train_command(Request request, Console& console);
void numerics_command(Request request, Console& console);
void bench_step_command(const Request& request, Console& console);

// Parses the arguments, runs the command, reports any error, and returns the exit code.
int run_command_line(int argc, const char* const* argv, Console& console);

}  // namespace mezzo
