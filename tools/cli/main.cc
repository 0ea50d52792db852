#include <unistd.h>

#include <iostream>

#include "mezzo/tools/cli/commands.h"

int main(int argc, char** argv) {
  mezzo::Console console(std::cout, std::cerr, isatty(STDERR_FILENO) != 0);
  return mezzo::run_command_line(argc, argv, console);
}
