#include <unistd.h>

#include <csignal>
#include <iostream>

#include "mezzo/tools/cli/commands.h"

int main(int argc, char** argv) {
  // A limit on file size is then an error like a full disk, with a message.
  std::signal(SIGXFSZ, SIG_IGN);
  mezzo::Console console(std::cout, std::cerr, isatty(STDERR_FILENO) != 0);
  return mezzo::run_command_line(argc, argv, console);
}
