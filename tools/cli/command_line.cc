// The flags, and the exit codes.

#include "mezzo/tools/cli/command_line.h"

#include <CLI/CLI.hpp>
#include <csignal>

#include "mezzo/framework/data/download.h"
#include "mezzo/framework/run/stop_signals.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/tools/cli/bench/commands.h"
#include "mezzo/vision/config_file.h"

namespace mezzo {
namespace {

enum ExitCode : uint8_t { kDone, kMachineFailed, kBadInput, kDiverged, kSignalled = 128 };

using config::Run;
using Text = const std::string&;

// Adds flags to one command. Each writes to the request's config, which is later laid over the config file.
class Flags {
 public:
  Flags(CLI::App& command, Request& request) : command_(command), request_(request) {}

  Flags& with_json(Console& console) {
    command_.add_flag("--json", console.json, "Write JSON Lines to standard output");
    return *this;
  }

  // For those that make batches.
  Flags& with_device() {
    count("--batch-size", "Images to a batch", &Run::set_batch_size);
    text("--precision", "MODE", "fp16 (default), bf16, tf32 or fp32",
         [](Run& run, Text name) { run.set_precision(precision(name)); });
    return with_device_alone();
  }

  Flags& with_device_alone() {
    text("--device", "NAME", "auto (default), cpu, cuda or cuda:N", [](Run& run, Text name) { run.set_device(name); });
    return *this;
  }

  void with_gpus() {
    command_.add_option("--gpu", request_.gpus, "A card to describe instead, several with commas, or all")
        ->type_name("NAME")
        ->delimiter(',');
  }

  void with_max_size() {
    text("--max-size", "N", "Stop the sweep at this size", [&request = request_](Run&, Text value) {
      request.max_size = number<uint16_t>(value);
      require(request.max_size >= 16, "it must be 16 or more");
    });
  }

  // For those that build a model of their own.
  Flags& with_model() {
    text("--model", "NAME", fmt::format("{}", fmt::join(model_names(), ", ")),
         [](Run& run, Text name) { run.set_model(name); });
    count("--image-size", "Side of the square images", &Run::set_image_size);
    return *this;
  }

  // For those that can run a language model.
  Flags& with_length() {
    text("--length", "TOKENS", "Of a language model's rows", [&request = request_](Run&, Text value) {
      request.length = number<uint32_t>(value);
      require(request.length >= 1, "it must be 1 or more");
    });
    return *this;
  }

  Flags& with_checkpoint(bool required) {
    text("--checkpoint", "FILE", "A checkpoint, or a known model's weights as safetensors",
         [&request = request_](Run&, Text path) { request.checkpoint = path; })
        ->required(required);
    return *this;
  }

  // For those that run training steps.
  Flags& with_steps() {
    command_.add_flag_callback(
        "--deterministic", [&request = request_] { request.run.set_deterministic(true); },
        "Bit-identical runs on one machine");
    command_.add_flag_callback("--no-fuse", [&request = request_] { request.fuse = false; }, "Run every op by itself");
    text("--matmul-unit", "UNIT", "fastest (default), tensor-cores or cuda-cores",
         [&request = request_](Run&, Text name) {
           constexpr std::string_view kUnits[] = {"fastest", "tensor-cores", "cuda-cores"};
           const auto* found = std::ranges::find(kUnits, name);
           require(found != std::end(kUnits), "'{}' is not a unit; use {}", name, fmt::join(kUnits, ", "));
           request.matmul_unit = static_cast<MatmulUnit>(found - kUnits);
         });
    text("--optimizer", "NAME", "sgd, adamw or muon (default: sgd for a ResNet, else adamw)", [](Run& run, Text name) {
      config::Optimizer::Kind kind{};
      require(config::Optimizer::Kind_Parse(name, &kind), "'{}' is not an optimizer; use sgd, adamw or muon", name);
      run.mutable_optimizer()->set_kind(kind);
    });
    command_.add_flag_callback(
        "--recompute", [&request = request_] { request.run.set_recompute(true); },
        "Run each block again in backward, to save memory");
    command_.add_flag("--explain", request_.explain, "Say why each GPU kernel was chosen and each step skipped");
    return *this;
  }

  Flags& with_skipping() {
    command_.add_flag_callback(
        "--skip-bad-files", [&request = request_] { request.run.set_skip_bad_files(true); },
        "Leave out images that cannot be read");
    return *this;
  }

  Flags& with_data() {
    text("--data", "PATH|NAME", "A folder of images, CIFAR batches or IDX files; or " + remote_set_names(),
         [](Run& run, Text path) { run.set_data(path); });
    return with_skipping();
  }

  // For those that follow a run's config.
  Flags& with_recipe(std::string& config_file) {
    text("--config", "FILE", "A run's config, as protobuf text; flags override it",
         [&](Run&, Text path) { config_file = path; });
    text("--init", "WEIGHTS", "Start from these safetensors weights", [](Run& run, Text path) { run.set_init(path); });
    text("--seed", "N", "Seeds the weights, order and augmentation",
         [](Run& run, Text value) { run.set_seed(number<uint64_t>(value)); });
    command_.add_flag_callback(
        "--no-augment", [&request = request_] { request.run.set_augment(false); },
        "Do not crop, shift or mirror the images");
    text("--loss-scale", "SCALE", "dynamic (default for fp16), none, or a fixed number", set_loss_scale);
    text("--layer-precision", "LAYER=MODE", "Another precision for a layer; may be repeated",
         [](Run& run, Text value) { *add_override(run, value).mutable_layer() = value.substr(0, value.find('=')); });
    text("--op-precision", "OP=MODE", "Another precision for an op; may be repeated",
         [](Run& run, Text value) { *add_override(run, value).mutable_op() = value.substr(0, value.find('=')); });
    return *this;
  }

  void with_training() {
    text("--out", "DIR", "Save the config, checkpoints and metrics here",
         [](Run& run, Text path) { run.set_out(path); });
    count("--checkpoint-every", "Also save at every Nth step", &Run::set_checkpoint_every);
    command_.add_flag("--resume", request_.resume, "Go on from the checkpoint in --out, if there is one");
    count("--epochs", "Passes over the data (default: 8)", &Run::set_epochs);
    count("--max-steps", "Stop after this many steps", &Run::set_max_steps);
    count("--accumulate", "Batches to a step", &Run::set_accumulate);
    text("--lr", "X", "Peak learning rate",
         [](Run& run, Text value) { run.mutable_optimizer()->set_lr(number<float>(value)); });
    text("--clip-norm", "X", "Limit on the gradient's L2 norm",
         [](Run& run, Text value) { run.mutable_optimizer()->set_clip_norm(number<float>(value)); });
    text("--on-overflow", "ACTION", "promote (default) widens what no loss scale cures; skip only skips",
         [](Run& run, Text name) {
           Run::OnOverflow action{};
           require(Run::OnOverflow_Parse(name, &action), "'{}' is not an action; use promote or skip", name);
           run.set_on_overflow(action);
         });
    text("--inject", "FAULT", "inf|-inf|nan:LAYER:STEP[-STEP][:backward][@RANK]; may be repeated",
         [](Run& run, Text fault) {
           Fault::parse(fault);
           run.add_inject(fault);
         });
    text("--rank-timeout", "SECONDS", "Stop if another rank is silent this long (default: 300)",
         [&request = request_](Run&, Text value) {
           request.group.timeout_seconds = number<double>(value);
           require(request.group.timeout_seconds > 0, "it must be above 0");
         });
    count("--numerics-every", "Report the numerics at every Nth step", &Run::set_numerics_every);
  }

  void with_images() { command_.add_option("IMAGE", request_.images, "JPEG or PNG files")->required(); }

  void with_export() {
    text("--out", "FILE", "FILE.safetensors or FILE.onnx", [](Run& run, Text path) { run.set_out(path); })->required();
  }

  Flags& with_page(Text picture) {
    text("--html", "FILE", "Also write a page with " + picture,
         [&request = request_](Run&, Text path) { request.html = path; });
    return *this;
  }

  void with_trace() {
    text("--trace", "FILE", "Also write a trace for Perfetto",
         [&request = request_](Run&, Text path) { request.trace = path; });
  }

 private:
  // CLI11's own conversion would read 010 as 8.
  template <class Number>
  static Number number(const std::string& text) {
    Number value{};
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    require(error != std::errc::result_out_of_range, "{} is out of range", text);
    require(error == std::errc() && end == text.data() + text.size(), "'{}' is not a {}", text,
            std::is_integral_v<Number> ? "whole number of 0 or more" : "number");
    return value;
  }

  static Run::Precision precision(Text name) { return static_cast<Run::Precision>(parse_precision(name)); }

  static void set_loss_scale(Run& run, Text value) {
    using Scale = config::LossScale;
    Scale& scale = *run.mutable_loss_scale();
    scale.set_mode(value == "dynamic" ? Scale::dynamic : value == "none" ? Scale::none : Scale::fixed);
    if (scale.mode() == Scale::fixed) scale.set_initial(number<float>(value));
  }

  static config::Override& add_override(Run& run, Text value) {
    require(value.find('=') != std::string::npos, "'{0}' needs a precision, as in {0}=fp32", value);
    config::Override& added = *run.add_override();
    added.set_precision(precision(value.substr(value.find('=') + 1)));
    return added;
  }

  // `use` runs each time that the flag is given.
  CLI::Option* text(Text flag, Text placeholder, Text help, const std::function<void(Run&, Text)>& use) {
    const auto use_named = [=, &run = request_.run](Text value) {
      try {
        require(!value.empty(), "the value is empty");
        use(run, value);
      } catch (const InvalidInput& error) {
        fail("{}: {}", flag, error.what());
      }
    };
    return command_.add_option_function<std::string>(flag, use_named, help)->type_name(placeholder)->trigger_on_parse();
  }

  void count(Text flag, Text help, void (Run::*set)(uint32_t)) {
    text(flag, "N", help, [set](Run& run, Text value) {
      require(number<uint32_t>(value) >= 1, "it must be 1 or more");
      (run.*set)(number<uint32_t>(value));
    });
  }

  CLI::App& command_;
  Request& request_;
};

void parse_and_run(int argc, const char* const* argv, Ranks& ranks, Console& console) {
  CLI::App app("Mixed-precision training on Tensor Cores.", "mezzo");
  app.require_subcommand(0, 1);
  app.set_version_flag("--version", fmt::format("mezzo {}", library_version()));
  Request request{.ranks = &ranks};
  std::string config_file;
  std::vector<std::pair<CLI::App*, std::function<void(const Request&, Console&)>>> commands;
  const auto add = [&](CLI::App& parent, Text name, Text help, auto command) {
    return Flags(*commands.emplace_back(parent.add_subcommand(name, help), command).first, request).with_json(console);
  };
  add(app, "train", "Train an image classifier", train_command)
      .with_data()
      .with_model()
      .with_device()
      .with_recipe(config_file)
      .with_steps()
      .with_training();
  add(app, "eval", "Measure a model's accuracy", eval_command).with_checkpoint(true).with_data().with_device();
  add(app, "predict", "Classify images", predict_command)
      .with_checkpoint(true)
      .with_skipping()
      .with_device()
      .with_images();
  add(app, "export", "Write a model for PyTorch or ONNX", export_command).with_checkpoint(true).with_export();
  add(app, "numerics", "Show how each layer's values fit FP16", numerics_command)
      .with_checkpoint(false)
      .with_data()
      .with_model()
      .with_length()
      .with_device()
      .with_recipe(config_file)
      .with_page("a heat map");
  add(app, "models", "List the models that --model takes", models_command);
  add(app, "device", "Show what a GPU can do at its peak", device_command).with_device_alone().with_gpus();
  add(app, "profile", "Show where a training step's time goes", profile_command)
      .with_model()
      .with_length()
      .with_device()
      .with_steps()
      .with_page("a roofline plot")
      .with_trace();
  CLI::App& bench = *app.add_subcommand("bench", "Measure speed");
  add(bench, "step", "Time a training step on random data", bench_step_command)
      .with_model()
      .with_length()
      .with_device()
      .with_steps();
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

  if (!config_file.empty()) {
    config::Run from_file = read_config(config_file);
    from_file.MergeFrom(request.run);
    request.run = from_file;
  }
  for (const auto& [command, run] : commands) {
    if (command->parsed()) return run(request, console);
  }
  fail("a command is needed\n{}", app.help());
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
    return kDone;
  } catch (const InvalidInput& error) {
    return report(kBadInput, error.what());
  } catch (const Diverged& error) {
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
