#pragma once

#include "mezzo/tools/cli/commands/commands.h"

namespace mezzo {

void bench_loader_command(const Request& request, Console& console);
void bench_step_command(const Request& request, Console& console);
void bench_gemm_command(const Request& request, Console& console);
void bench_gemv_command(const Request& request, Console& console);
void bench_elementwise_command(const Request& request, Console& console);
void bench_memory_command(const Request& request, Console& console);
void bench_lstm_command(const Request& request, Console& console);
void bench_attention_command(const Request& request, Console& console);

}  // namespace mezzo
