#pragma once

#include "mezzo/tools/cli/commands/commands.h"

namespace mezzo {

void bench_sample_command(CliRequest request, Console& console);
void bench_loader_command(const CliRequest& request, Console& console);
void bench_step_command(const CliRequest& request, Console& console);
void bench_gemm_command(const CliRequest& request, Console& console);
void bench_gemv_command(const CliRequest& request, Console& console);
void bench_elementwise_command(const CliRequest& request, Console& console);
void bench_memory_command(const CliRequest& request, Console& console);
void bench_lstm_command(const CliRequest& request, Console& console);
void bench_attention_command(const CliRequest& request, Console& console);

}  // namespace mezzo
