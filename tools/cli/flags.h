#pragma once

#include <CLI/CLI.hpp>

#include "mezzo/framework/data/remote_sets.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/tools/cli/commands/commands.h"

namespace mezzo {

using config::Run;
using Text = const std::string&;

// Adds flags to one command. Each writes to the request's config, which is later laid over the config file.
class Flags {
 public:
  Flags(CLI::App& command, CliRequest& request) : command_(command), request_(request) {}

  Flags& with_json(Console& console) {
    command_.add_flag("--json", console.json, "Write JSON Lines to standard output");
    return *this;
  }

  // For those that make batches.
  Flags& with_device() {
    count("--batch-size", "Images to a batch", &Run::set_batch_size);
    text("--precision", "MODE", "fp16 (default), bf16, tf32, fp32 or fp8",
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
    text("--model", "NAME|FILE.onnx", fmt::format("{}", fmt::join(model_names(), ", ")),
         [](Run& run, Text name) { run.set_model(name); });
    return with_image_size();
  }

  Flags& with_image_size() {
    text("--image-size", "N|HEIGHTxWIDTH", "Of the images that the model sees", [](Run& run, Text value) {
      const size_t times = lower_case(value).find('x');
      const auto height = number<uint32_t>(value.substr(0, times));
      const auto width = times == std::string::npos ? height : number<uint32_t>(value.substr(times + 1));
      require(std::min(height, width) >= 1, "it must be 1 or more");
      run.set_image_size(height);
      width == height ? run.clear_image_width() : run.set_image_width(width);
    });
    return *this;
  }

  Flags& with_lora() {
    text("--lora", "RANK", "Freeze the model, and train adapters of this rank",
         [&request = request_](Run&, Text value) {
           request.lora_rank = number<uint32_t>(value);
           require(request.lora_rank >= 1, "it must be 1 or more");
         });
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

  Flags& with_statistics() {
    text("--mean", "R,G,B", "What images are normalised by, from 0 to 1 or to 255",
         [](Run& run, Text values) { *run.mutable_mean() = numbers(values); });
    text("--deviation", "R,G,B", "Likewise", [](Run& run, Text values) { *run.mutable_deviation() = numbers(values); });
    return *this;
  }

  Flags& with_checkpoint(bool required) {
    text("--checkpoint", "WEIGHTS", "A safetensors or ONNX file, a run's or a model's folder, or hf:OWNER/NAME",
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
    text("--optimizer", "NAME", "sgd, adamw or muon (default: sgd for a ResNet or cifarnet, else adamw)",
         [](Run& run, Text name) {
           config::Optimizer::Kind kind{};
           require(config::Optimizer::Kind_Parse(name, &kind), "'{}' is not an optimizer; use sgd, adamw or muon",
                   name);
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
    text("--data", "PATH|NAME",
         "A folder of images, CIFAR batches or IDX files; a CSV table of labels; or " + remote_set_names(),
         [](Run& run, Text path) { run.set_data(path); });
    text("--file-column", "NAME", "A table's column of files", [](Run& run, Text name) { run.set_file_column(name); });
    text("--label-column", "NAME", "Its column of labels, or its columns of 0 and 1 with commas between",
         [](Run& run, Text name) { run.set_label_column(name); });
    text("--split-column", "NAME|none", "Its column that says train, val or test",
         [](Run& run, Text name) { run.set_split_column(name); });
    return with_skipping();
  }

  // For those that follow a run's config.
  Flags& with_recipe(std::string& config_file) {
    text("--config", "FILE", "A run's config, as protobuf text; flags override it",
         [&](Run&, Text path) { config_file = path; });
    text("--init", "WEIGHTS", "Start from a safetensors file, a folder or hf:OWNER/NAME",
         [](Run& run, Text path) { run.set_init(path); });
    text("--seed", "N", "Seeds the weights, order and augmentation",
         [](Run& run, Text value) { run.set_seed(number<uint64_t>(value)); });
    command_.add_flag_callback(
        "--no-augment", [&request = request_] { request.run.set_augment(false); },
        "Do not crop, shift or mirror the images");
    text("--fit", "KIND", "auto (default), crop, stretch or pad, for pictures of another shape than the model's",
         [](Run& run, Text name) { run.set_fit(choice<config::Fit>(name, "auto, crop, stretch or pad")); });
    text("--mirror", "WHEN", "auto (default) decides from the data; on or off",
         [](Run& run, Text name) { run.set_mirror(choice<config::Mirror>(name, "auto, on or off")); });
    text("--group-column", "NAME|none", "A table's column of subjects, each of which is held out whole or not at all",
         [](Run& run, Text name) { run.set_group_column(name); });
    command_.add_flag_callback(
        "--multi-label", [&request = request_] { request.run.set_multi_label(true); },
        "An image may have any number of classes");
    with_loss_scale();
    text("--layer-precision", "LAYER=MODE", "Another precision for a layer; may be repeated",
         [](Run& run, Text value) { *add_override(run, value).mutable_layer() = value.substr(0, value.find('=')); });
    text("--op-precision", "OP=MODE", "Another precision for an op; may be repeated",
         [](Run& run, Text value) { *add_override(run, value).mutable_op() = value.substr(0, value.find('=')); });
    return *this;
  }

  Flags& with_loss_scale() {
    text("--loss-scale", "SCALE", "dynamic (default for fp16 and fp8), none, or a fixed number", set_loss_scale);
    return *this;
  }

  Flags& with_accumulation() {
    count("--accumulate", "Batches to a step", &Run::set_accumulate);
    return *this;
  }

  Flags& with_training() {
    text("--out", "DIR", "Save the config, checkpoints and metrics here",
         [](Run& run, Text path) { run.set_out(path); });
    count("--checkpoint-every", "Also save at every Nth step", &Run::set_checkpoint_every);
    command_.add_flag("--resume", request_.resume, "Go on from the checkpoint in --out, if there is one");
    count("--epochs", "Passes over the data (default: 8)", &Run::set_epochs);
    count("--max-steps", "Stop after this many steps", &Run::set_max_steps);
    with_accumulation();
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
    return *this;
  }

  void with_regularisation() {
    text("--freeze", "LAYERS", "backbone, or layers with commas between",
         [](Run& run, Text layers) { run.set_freeze(layers); });
    text("--class-weights", "KIND", "balanced makes each class count alike; equal (default) each image",
         [](Run& run, Text name) {
           Run::ClassWeights kind{};
           require(Run::ClassWeights_Parse(name, &kind), "'{}' is no kind of weights; use balanced or equal", name);
           run.set_class_weights(kind);
         });
    text("--schedule", "SHAPE", "linear (default), cosine or constant, after a warm-up", [](Run& run, Text name) {
      config::Schedule::Decay decay{};
      require(config::Schedule::Decay_Parse(name, &decay), "'{}' is not a schedule; use linear, cosine or constant",
              name);
      run.mutable_schedule()->set_decay(decay);
    });
    text("--weight-decay", "X", "(default: 0.0005 for SGD, else 0.01)",
         [](Run& run, Text value) { run.mutable_optimizer()->set_weight_decay(number<float>(value)); });
    real("--label-smoothing", "X", "(default: 0.1)", &Run::set_label_smoothing);
    real("--mixup", "ALPHA", "Blend images in pairs; 0.2 is usual", &Run::set_mixup);
    real("--cutmix", "ALPHA", "Paste a part of one image into another; 1 is usual", &Run::set_cutmix);
    real("--randaugment", "MAGNITUDE", "Two random edits of each image, up to 30; 9 is usual", &Run::set_randaugment);
    real("--drop-path", "X", "The last block's probability of dropping its branch", &Run::set_drop_path);
    real("--ema", "DECAY", "Keep and use a moving average of the weights; 0.999 is usual", &Run::set_ema);
    text("--early-stop", "EPOCHS", "Stop after this many that are no better than the best; 0 for never",
         [](Run& run, Text value) { run.set_early_stop(number<uint32_t>(value)); });
  }

  Flags& with_csv() {
    text("--csv", "FILE", "Also write a row for each image",
         [&request = request_](Run&, Text path) { request.csv = path; });
    return *this;
  }

  void with_measuring() {
    command_.add_flag("--tta", request_.assessing.mirrors, "Average over each image and its mirror image");
    text("--split", "val|test", "The part of the data (default: val, or else test)",
         [&request = request_](Run&, Text name) {
           require(name == "val" || name == "test", "'{}' is not a part; use val or test", name);
           request.assessing.part = name == "val" ? DataPart::kValidation : DataPart::kTest;
         });
  }

  void with_images() {
    text("--top-k", "N", "How many classes to give for each image (default: 1)",
         [&request = request_](Run&, Text value) {
           request.top_k = number<uint32_t>(value);
           require(request.top_k >= 1, "it must be 1 or more");
         });
    text("--features", "FILE", "Also write what the head reads, as safetensors",
         [&request = request_](Run&, Text path) { request.features = path; });
    command_.add_option("IMAGE", request_.images, "Pictures, or folders of them")->required();
  }

  // For those that run an ONNX graph in 16 bits.
  Flags& with_inputs() {
    command_.add_option("--inputs", request_.inputs, "Batches of an ONNX model's inputs, as .safetensors or .npz")
        ->type_name("FILE");
    text("--tolerance", "X", "On the outputs' relative L2 error (default: 0.01)",
         [&request = request_](Run&, Text value) { request.tolerance = number<double>(value); });
    return *this;
  }

  Flags& with_check() {
    command_.add_flag("--check", request_.checks, "Exit with 3 if the model is not safe in that precision");
    return *this;
  }

  void with_export() {
    text("--precision", "MODE", "fp16 or bf16 for an ONNX file in mixed precision; fp32 (default)",
         [](Run& run, Text name) { run.set_precision(precision(name)); });
    text("--out", "FILE", "FILE.safetensors or FILE.onnx", [](Run& run, Text path) { run.set_out(path); })->required();
  }

  Flags& with_page(Text picture) {
    text("--html", "FILE", "Also write a page with " + picture,
         [&request = request_](Run&, Text path) { request.html = path; });
    return *this;
  }

  Flags& with_plan() {
    CLI::Option* plan = command_.add_flag("--plan", request_.plans, "List the step's kernels and bytes, with no GPU");
    text("--gpu", "NAME", "The card to plan for (default: h100)", [&request = request_](Run&, Text name) {
      request.gpus = {name};
    })->needs(plan);
    command_.add_flag("--compile", request_.compiles, "Also compile its generated kernels into the cache")->needs(plan);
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

  static google::protobuf::RepeatedField<float> numbers(Text list) {
    google::protobuf::RepeatedField<float> all;
    std::istringstream pieces(replaced(list, ",", " "));
    for (std::string piece; pieces >> piece;) all.Add(number<float>(piece));
    return all;
  }

  template <class Holder>
  static Holder::Kind choice(Text name, std::string_view names) {
    typename Holder::Kind kind{};
    require(Holder::Kind_Parse(name, &kind), "'{}' is none of {}", name, names);
    return kind;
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

  void real(Text flag, Text placeholder, Text help, void (Run::*set)(float)) {
    text(flag, placeholder, help, [set](Run& run, Text value) { (run.*set)(number<float>(value)); });
  }

  CLI::App& command_;
  CliRequest& request_;
};

}  // namespace mezzo
