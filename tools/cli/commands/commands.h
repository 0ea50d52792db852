#pragma once

#include "mezzo/tools/cli/commands/ranks.h"
#include "mezzo/vision/config_file.h"

namespace mezzo {

// What the flags say.
struct CliRequest {
  config::Run run;  // the config file, overridden by flags
  bool explain = false;
  bool fuse = true;
  std::string html;
  std::string csv;
  std::string features;
  AssessOptions assessing;
  int64_t top_k = 0;  // 0 if not given
  bool resume = false;
  std::string checkpoint;
  std::vector<std::string> images;
  std::vector<std::string> inputs;  // of an ONNX graph
  std::optional<double> tolerance;
  bool checks = false;
  MatmulUnit matmul_unit = MatmulUnit::kFastest;
  std::vector<std::string> gpus;
  std::string trace;
  bool plans = false;
  bool compiles = false;
  int64_t max_size = 0;
  int64_t length = 0;  // in tokens
  int64_t lora_rank = 0;
  GroupOptions group;
  Ranks* ranks = nullptr;

  ExecutionOptions execution() const {
    return {.deterministic = run.deterministic(), .fuse = fuse, .matmul_unit = matmul_unit};
  }
};

void train_command(const CliRequest& request, Console& console);
void numerics_command(CliRequest request, Console& console);
void onnx_numerics_command(const std::string& file, const CliRequest& request, Console& console);
void convert_command(const CliRequest& request, Console& console);
void eval_command(const CliRequest& request, Console& console);
void predict_command(const CliRequest& request, Console& console);
void export_command(const CliRequest& request, Console& console);
void models_command(const CliRequest& request, Console& console);
void device_command(const CliRequest& request, Console& console);
void profile_command(const CliRequest& request, Console& console);
void plan_command(const CliRequest& request, Console& console);

}  // namespace mezzo
