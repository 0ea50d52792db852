// The flags, and the exit codes.

#include <CLI/CLI.hpp>

#include "mezzo/framework/runtime/require.h"
#include "mezzo/tools/cli/commands.h"
#include "mezzo/tools/cli/config_file.h"

namespace mezzo {
namespace {

enum ExitCode : uint8_t { kDone, kMachineFailed, kBadInput, kDiverged };

// Adds flags to one command. Each writes to the request's config, which is later laid over the config file.
class Flags {
 public:
  Flags(CLI::App& command, Request& request) : command_(command), request_(request), run_(request.run) {}

  void add_shared(Console& console) {
    text("--model", "NAME", fmt::format("{}", fmt::join(ResNet::names(), ", ")),
         [&run = run_](const std::string& name) { run.set_model(name); });
    count("--batch-size", "Images to a batch", &config::Run::set_batch_size);
    count("--image-size", "Side of the square images", &config::Run::set_image_size);
    text("--precision", "MODE", "fp16 (default), bf16, tf32 or fp32", [&run = run_](const std::string& name) {
      run.set_precision(static_cast<config::Run::Precision>(parse_precision(name)));
    });
    text("--device", "NAME", "auto (default), cpu, cuda or cuda:N",
         [&run = run_](const std::string& name) { run.set_device(name); });
    command_.add_flag_callback(
        "--deterministic", [&run = run_] { run.set_deterministic(true); }, "Bit-identical runs on one machine");
    command_.add_flag_callback("--no-fuse", [&request = request_] { request.fuse = false; }, "Run every op by itself");
    command_.add_flag("--explain", request_.explain, "List each GPU kernel that was chosen, and why");
    command_.add_flag("--json", console.json, "Write JSON Lines to standard output");
  }

  void add_training(std::string& config_file) {
    text("--config", "FILE", "A run's config, as protobuf text; flags override it",
         [&](const std::string& path) { config_file = path; });
    text("--data", "PATH", "An image folder, or a folder of IDX files (default: a sample of Fashion-MNIST)",
         [&run = run_](const std::string& path) { run.set_data(path); });
    text("--out", "DIR", "Save the resolved config here",
         [&run = run_](const std::string& path) { run.set_out(path); });
    count("--epochs", "Passes over the data (default: 8)", &config::Run::set_epochs);
    count("--max-steps", "Stop after this many steps", &config::Run::set_max_steps);
    count("--accumulate", "Batches to a step", &config::Run::set_accumulate);
    text("--optimizer", "NAME", "sgd (default) or adamw", [&run = run_](const std::string& name) {
      config::Optimizer::Kind kind{};
      require(config::Optimizer::Kind_Parse(name, &kind), "'{}' is not an optimizer; use sgd or adamw", name);
      run.mutable_optimizer()->set_kind(kind);
    });
    text("--lr", "X", "Peak learning rate",
         [&run = run_](const std::string& value) { run.mutable_optimizer()->set_lr(number<float>(value)); });
    text("--clip-norm", "X", "Limit on the gradient's L2 norm",
         [&run = run_](const std::string& value) { run.mutable_optimizer()->set_clip_norm(number<float>(value)); });
    text("--loss-scale", "SCALE", "dynamic (default for fp16), none, or a fixed number",
         [&run = run_](const std::string& value) {
           config::LossScale& scale = *run.mutable_loss_scale();
           if (value == "dynamic" || value == "none")
             return scale.set_mode(value == "none" ? config::LossScale::none : config::LossScale::dynamic);
           scale.set_mode(config::LossScale::fixed);
           scale.set_initial(number<float>(value));
         });
    text("--seed", "N", "Seeds the weights, order and augmentation",
         [&run = run_](const std::string& value) { run.set_seed(number<uint64_t>(value)); });
    command_.add_flag_callback(
        "--no-augment", [&run = run_] { run.set_augment(false); }, "Do not shift or mirror the images");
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

  void text(const std::string& flag, const std::string& placeholder, const std::string& help,
            const std::function<void(const std::string&)>& use) {
    const auto use_named = [=](const std::string& value) {
      try {
        require(!value.empty(), "the value is empty");
        use(value);
      } catch (const InvalidInput& error) {
        fail("{}: {}", flag, error.what());
      }
    };
    command_.add_option_function<std::string>(flag, use_named, help)->type_name(placeholder)->take_last();
  }

  void count(const std::string& flag, const std::string& help, void (config::Run::*set)(uint32_t)) {
    text(flag, "N", help, [&run = run_, set](const std::string& value) {
      require(number<uint32_t>(value) >= 1, "it must be 1 or more");
      (run.*set)(number<uint32_t>(value));
    });
  }

  CLI::App& command_;
  Request& request_;
  config::Run& run_;
};

void parse_and_run(int argc, const char* const* argv, Console& console) {
  CLI::App app("Mixed-precision training on Tensor Cores.", "mezzo");
  Request request;
  std::string config_file;
  CLI::App& train = *app.add_subcommand("train", "Train a ResNet");
  Flags(train, request).add_training(config_file);
  Flags(train, request).add_shared(console);
  CLI::App& bench_step =
      *app.add_subcommand("bench", "Measure speed")->add_subcommand("step", "Time a training step on random data");
  Flags(bench_step, request).add_shared(console);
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
