#include "mezzo/tools/cli/command_line.h"

int main(int argc, char** argv) { return mezzo::run_program(argc, argv); }
