// The flags, and the exit codes.

#include <CLI/CLI.hpp>

#include "mezzo/framework/runtime/require.h"
#include "mezzo/tools/cli/commands.h"
#include "mezzo/tools/cli/config_file.h"

namespace mezzo {
namespace {

enum ExitCode : uint8_t { kDone, kMachineFailed, kBadInput, kDiverged };

using config::Run;
using Text = const std::string&;

// Adds flags to one command. Each writes to the request's config, which is later laid over the config file.
class Flags {
 public:
  Flags(CLI::App& command, Request& request) : command_(command), request_(request) {}

  // For every command.
  Flags& with_model(Console& console) {
    text("--model", "NAME", fmt::format("{}", fmt::join(ResNet::names(), ", ")),
         [](Run& run, Text name) { run.set_model(name); });
    count("--batch-size", "Images to a batch", &Run::set_batch_size);
    count("--image-size", "Side of the square images", &Run::set_image_size);
    text("--precision", "MODE", "fp16 (default), bf16, tf32 or fp32",
         [](Run& run, Text name) { run.set_precision(precision(name)); });
    text("--device", "NAME", "auto (default), cpu, cuda or cuda:N", [](Run& run, Text name) { run.set_device(name); });
    command_.add_flag("--json", console.json, "Write JSON Lines to standard output");
    return *this;
  }

  // For those that run training steps.
  Flags& with_steps() {
    command_.add_flag_callback(
        "--deterministic", [&request = request_] { request.run.set_deterministic(true); },
        "Bit-identical runs on one machine");
    command_.add_flag_callback("--no-fuse", [&request = request_] { request.fuse = false; }, "Run every op by itself");
    command_.add_flag("--explain", request_.explain, "Say why each GPU kernel was chosen and each step skipped");
    return *this;
  }

  // For those that read data.
  Flags& with_data(std::string& config_file) {
    text("--config", "FILE", "A run's config, as protobuf text; flags override it",
         [&](Run&, Text path) { config_file = path; });
    text("--data", "PATH", "An image folder, or a folder of IDX files (default: a sample of Fashion-MNIST)",
         [](Run& run, Text path) { run.set_data(path); });
    text("--seed", "N", "Seeds the weights, order and augmentation",
         [](Run& run, Text value) { run.set_seed(number<uint64_t>(value)); });
    command_.add_flag_callback(
        "--no-augment", [&request = request_] { request.run.set_augment(false); }, "Do not shift or mirror the images");
    text("--loss-scale", "SCALE", "dynamic (default for fp16), none, or a fixed number", set_loss_scale);
    text("--layer-precision", "LAYER=MODE", "Another precision for a layer; may be repeated",
         [](Run& run, Text value) { *add_override(run, value).mutable_layer() = value.substr(0, value.find('=')); });
    text("--op-precision", "OP=MODE", "Another precision for an op; may be repeated",
         [](Run& run, Text value) { *add_override(run, value).mutable_op() = value.substr(0, value.find('=')); });
    return *this;
  }

  void with_training() {
    text("--out", "DIR", "Save the resolved config here", [](Run& run, Text path) { run.set_out(path); });
    count("--epochs", "Passes over the data (default: 8)", &Run::set_epochs);
    count("--max-steps", "Stop after this many steps", &Run::set_max_steps);
    count("--accumulate", "Batches to a step", &Run::set_accumulate);
    text("--optimizer", "NAME", "sgd (default) or adamw", [](Run& run, Text name) {
      config::Optimizer::Kind kind{};
      require(config::Optimizer::Kind_Parse(name, &kind), "'{}' is not an optimizer; use sgd or adamw", name);
      run.mutable_optimizer()->set_kind(kind);
    });
    text("--lr", "X", "Peak learning rate",
         [](Run& run, Text value) { run.mutable_optimizer()->set_lr(number<float>(value)); });
    text("--clip-norm", "X", "Limit on the gradient's L2 norm",
         [](Run& run, Text value) { run.mutable_optimizer()->set_clip_norm(number<float>(value)); });
    text("--inject", "FAULT", "inf|-inf|nan:LAYER:STEP[-STEP][:backward]; may be repeated", [](Run& run, Text fault) {
      Fault::parse(fault);
      run.add_inject(fault);
    });
    count("--numerics-every", "Report the numerics at every Nth step", &Run::set_numerics_every);
  }

  void with_page() {
    text("--html", "FILE", "Also write a page with a heat map",
         [&request = request_](Run&, Text path) { request.html = path; });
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
  void text(Text flag, Text placeholder, Text help, const std::function<void(Run&, Text)>& use) {
    const auto use_named = [=, &run = request_.run](Text value) {
      try {
        require(!value.empty(), "the value is empty");
        use(run, value);
      } catch (const InvalidInput& error) {
        fail("{}: {}", flag, error.what());
      }
    };
    command_.add_option_function<std::string>(flag, use_named, help)->type_name(placeholder)->trigger_on_parse();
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

void parse_and_run(int argc, const char* const* argv, Console& console) {
  CLI::App app("Mixed-precision training on Tensor Cores.", "mezzo");
  app.require_subcommand(0, 1);
  Request request;
  std::string config_file;
  CLI::App& train = *app.add_subcommand("train", "Train a ResNet");
  Flags(train, request).with_model(console).with_data(config_file).with_steps().with_training();
  CLI::App& numerics = *app.add_subcommand("numerics", "Show how each layer's values fit FP16");
  Flags(numerics, request).with_model(console).with_data(config_file).with_page();
  CLI::App& bench_step =
      *app.add_subcommand("bench", "Measure speed")->add_subcommand("step", "Time a training step on random data");
  Flags(bench_step, request).with_model(console).with_steps();
  try {
    app.parse(argc, argv);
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
  if (train.parsed()) return train_command(request, console);
  if (numerics.parsed()) return numerics_command(request, console);
  if (bench_step.parsed()) return bench_step_command(request, console);
  fail("a command is needed\n{}", app.help());
}

}  // namespace

int run_command_line(int argc, const char* const* argv, Console& console) {
  const auto report = [&](ExitCode code, std::string_view message, std::string_view advice = "") {
    console.notice(fmt::format("mezzo: {}{}", message, advice));
    return code;
  };
  try {
    parse_and_run(argc, argv, console);
    return kDone;
  } catch (const InvalidInput& error) {
    return report(kBadInput, error.what());
  } catch (const Diverged& error) {
    return report(kDiverged, error.what());
  } catch (const OutOfMemory& error) {
    return report(kMachineFailed, error.what(), ". Try a smaller --batch-size or --image-size.");
  } catch (const std::bad_alloc&) {
    return report(kMachineFailed, "out of host memory");
  } catch (const std::exception& error) {
    return report(kMachineFailed, error.what());
  }
}

}  // namespace mezzo
