#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <iostream>

#include "mezzo/tools/cli/command_line.h"

namespace mezzo {

int run_program(int argc, const char* const* argv) {
  const std::ios_base::Init streams;  // an older C++ runtime leaves that to the program
  // The next file that any library opened would take a closed stream's place. Writing to these still fails.
  for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; ++stream) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
  // A limit on file size is then an error like a full disk, with a message.
  std::signal(SIGXFSZ, SIG_IGN);
  // With the default of 8 queues, the JPEG decoder's streams share some with training, and wait behind its steps.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  Console console(std::cout, std::cerr, isatty(STDERR_FILENO) != 0);
  return run_command_line(argc, argv, console);
}

}  // namespace mezzo
