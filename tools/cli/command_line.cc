// The commands, and the exit codes.

#include "mezzo/tools/cli/command_line.h"

#include <csignal>

#include "mezzo/framework/run/stop_signals.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/tools/cli/bench/commands.h"
#include "mezzo/tools/cli/flags.h"
#include "mezzo/vision/config_file.h"
#include "mezzo/vision/outputs.h"

namespace mezzo {
namespace {

enum ExitCode : uint8_t { kDone, kMachineFailed, kBadInput, kDiverged, kSignalled = 128 };

void parse_and_run(int argc, const char* const* argv, Ranks& ranks, Console& console) {
  CLI::App app("Mixed-precision training on Tensor Cores.", "mezzo");
  app.require_subcommand(0, 1);
  app.set_version_flag("--version", fmt::format("mezzo {}", library_version()));
  CliRequest request{.ranks = &ranks};
  std::string config_file;
  std::vector<std::pair<CLI::App*, std::function<void(const CliRequest&, Console&)>>> commands;
  const auto add = [&](CLI::App& parent, Text name, Text help, auto command) {
    return Flags(*commands.emplace_back(parent.add_subcommand(name, help), command).first, request).with_json(console);
  };
  add(app, "train", "Train an image classifier", train_command)
      .with_data()
      .with_model()
      .with_device()
      .with_recipe(config_file)
      .with_steps()
      .with_statistics()
      .with_training()
      .with_regularisation();
  add(app, "eval", "Measure a model's accuracy", eval_command)
      .with_checkpoint(true)
      .with_data()
      .with_device()
      .with_image_size()
      .with_statistics()
      .with_page("curves, confusions and the worst mistakes")
      .with_csv()
      .with_measuring();
  add(app, "predict", "Classify images", predict_command)
      .with_checkpoint(true)
      .with_skipping()
      .with_device()
      .with_image_size()
      .with_statistics()
      .with_csv()
      .with_images();
  add(app, "export", "Write a model for PyTorch or ONNX", export_command)
      .with_checkpoint(true)
      .with_image_size()
      .with_statistics()
      .with_data()
      .with_inputs()
      .with_export();
  add(app, "numerics", "Show how each layer's values fit FP16", numerics_command)
      .with_checkpoint(false)
      .with_data()
      .with_model()
      .with_length()
      .with_device()
      .with_recipe(config_file)
      .with_statistics()
      .with_inputs()
      .with_check()
      .with_page("a heat map");
  add(app, "models", "List the models that --model takes", models_command);
  add(app, "device", "Show what a GPU can do at its peak", device_command).with_device_alone().with_gpus();
  add(app, "profile", "Show where a training step's time goes", profile_command)
      .with_model()
      .with_length()
      .with_lora()
      .with_device()
      .with_steps()
      .with_page("a roofline plot")
      .with_plan()
      .with_trace();
  CLI::App& bench = *app.add_subcommand("bench", "Measure speed");
  add(bench, "step", "Time a training step on random data", bench_step_command)
      .with_model()
      .with_length()
      .with_lora()
      .with_accumulation()
      .with_loss_scale()
      .with_device()
      .with_steps();
  add(bench, "sample", "Time a language model's sampling", bench_sample_command)
      .with_model()
      .with_length()
      .with_device();
  add(bench, "loader", "Time the making of batches", bench_loader_command).with_data().with_model().with_device();
  add(bench, "gemm", "Time matrix products against the peaks", bench_gemm_command).with_device_alone().with_max_size();
  add(bench, "gemv", "Time matrix-vector products against a copy", bench_gemv_command)
      .with_device_alone()
      .with_max_size();
  add(bench, "elementwise", "Time elementwise work in FP32 and FP16", bench_elementwise_command).with_device_alone();
  add(bench, "memory", "Measure bandwidth and latency", bench_memory_command).with_device_alone();
  add(bench, "lstm", "Time an LSTM in FP16 and FP32", bench_lstm_command).with_device_alone();
  add(bench, "attention", "Time attention at aligned and unaligned lengths", bench_attention_command)
      .with_device_alone();
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForVersion& version) {
    console.json = false;
    return console.result({}, version.what());
  } catch (const CLI::Success&) {
    console.json = false;
    return console.result({}, app.help());
  } catch (const CLI::ParseError& error) {
    fail("{}; see mezzo --help", error.what());
  }

  if (!config_file.empty()) request.run = overridden(read_config(config_file), request.run);
  std::vector read = request.inputs;
  read.insert(read.end(),
              {config_file, request.checkpoint, request.run.init(), request.run.model(), request.run.data()});
  for (const std::string& output : {request.html, request.csv, request.trace}) {
    if (!output.empty()) check_output(output, read);
  }
  for (const auto& [command, run] : commands) {
    if (command->parsed()) return run(request, console);
  }
  throw InvalidInput("a command is needed\n" + app.help());
}

}  // namespace

int run_command_line(int argc, const char* const* argv, Console& console) {
  Ranks ranks;
  const auto report = [&](int code, std::string_view message, std::string_view advice = "") {
    ranks.report(fmt::format("{}{}", message, advice), code >= kDiverged, console);
    return code;
  };
  try {
    parse_and_run(argc, argv, ranks, console);
    report_missing_compiler(console);
    return console.has_lost_output() ? report(kMachineFailed, "standard output could not be written") : kDone;
  } catch (const InvalidInput& error) {
    return report(kBadInput, error.what());
  } catch (const Diverged& error) {
    return report(kDiverged, error.what());
  } catch (const Inaccurate& error) {
    return report(kDiverged, error.what());
  } catch (const Interrupted& error) {
    return report(kSignalled + (StopSignals::received() != 0 ? StopSignals::received() : SIGTERM), error.what());
  } catch (const OutOfMemory& error) {
    return report(kMachineFailed, error.what(), ". Try a smaller --batch-size or --image-size.");
  } catch (const std::bad_alloc&) {
    return report(kMachineFailed, "out of host memory");
  } catch (const std::exception& error) {
    return report(kMachineFailed, error.what());
  }
}

}  // namespace mezzo
