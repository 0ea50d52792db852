#include "mezzo/tools/cli/commands/commands.h"

#include <span>

#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/util/files.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/tools/cli/output/onnx_numerics.h"
#include "mezzo/vision/example_images.h"
#include "mezzo/vision/outputs.h"

namespace mezzo {

namespace {

ConversionOptions conversion_options(const CliRequest& request) {
  return {static_cast<Precision>(request.run.precision()), request.tolerance.value_or(ConversionOptions().tolerance)};
}

std::optional<OnnxInputs> input_files(const CliRequest& request) {
  require(request.inputs.empty() || !request.run.has_data(), "give --inputs or --data, not both");
  return request.inputs.empty() ? std::nullopt
                                : std::optional(OnnxInputs::from_files({request.inputs.begin(), request.inputs.end()}));
}

OnnxInputs inputs_for(const std::string& file, const CliRequest& request, Console& console) {
  require(!request.inputs.empty() || request.run.has_data(),
          "{} needs real inputs, since random ones prove nothing: give --inputs FILE.npz, or --data for images", file);
  const std::optional<OnnxInputs> files = input_files(request);
  return files ? *files : example_images(file, request.run, console.notifier());
}

// Nodes that have one reason share a line.
std::string describe_changes(std::string_view kind, const std::vector<OnnxChange>& changes) {
  constexpr size_t kMostLines = 12;
  std::vector<std::pair<const OnnxChange*, int>> groups;
  for (const OnnxChange& change : changes) {
    const auto group = std::ranges::find(groups, change.reason, [](const auto& each) { return each.first->reason; });
    ++(group != groups.end() ? *group : groups.emplace_back(&change, 0)).second;
  }
  std::string text =
      changes.empty() ? "" : fmt::format("{} {} node{}:\n", kind, changes.size(), changes.size() > 1 ? "s" : "");
  for (const auto& [first, count] : std::span(groups).first(std::min(groups.size(), kMostLines)))
    text += fmt::format("  {}{}: {}\n", first->description(), count > 1 ? fmt::format(" and {} more", count - 1) : "",
                        first->reason);
  return text + (groups.size() > kMostLines ? "  --json lists the rest\n" : "");
}

}  // namespace

void onnx_numerics_command(const std::string& file, const CliRequest& request, Console& console) {
  require(request.checkpoint.empty() || !request.run.has_model(), "give --model or --checkpoint, not both");
  require(request.run.override().empty(),
          "an ONNX file's types are its own, so --layer-precision and --op-precision do not apply");
  const OnnxNumerics numerics = measure_numerics(file, inputs_for(file, request, console), conversion_options(request));
  const std::string title = fmt::format("Numerics of {} {} {}", printable(file),
                                        numerics.is_as_written ? "with its own types, in" : "with every node in",
                                        name_of(numerics.options.precision));
  console.notice(title);
  if (!request.html.empty()) write_file(request.html, {numerics_page(numerics, title)});
  console.result(log_numerics(numerics, console), numerics_table(numerics));
  require<Inaccurate>(!request.checks || numerics.is_safe(), "{}: {}", file, numerics.verdict());
}

void convert_command(const CliRequest& request, Console& console) {
  const std::string& out = request.run.out();
  const ConversionOptions options = conversion_options(request);
  require(options.precision == Precision::kFp16 || options.precision == Precision::kBf16,
          "--precision: a file can have fp16, bf16 or fp32, not {}", name_of(options.precision));
  require(is_onnx_file(out), "--precision {} writes ONNX, so the name must end in .onnx", name_of(options.precision));
  std::vector read = request.inputs;
  read.push_back(request.checkpoint);
  check_output(out, read);
  config::Run changes = request.run;
  changes.set_device("cpu");
  const Conversion conversion =
      is_onnx_file(request.checkpoint)
          ? convert_onnx(request.checkpoint, inputs_for(request.checkpoint, request, console), out, options)
          : TrainedModel(request.checkpoint, RunConfig({changes}), Wording::kCommandLine, console.notifier())
                .convert_to(out, options, input_files(request));

  Record record{{"event", "export"},
                {"file", out},
                {"precision", std::string(name_of(options.precision))},
                {"fp16_share", conversion.share},
                {"error", conversion.error}};
  if (conversion.held_back_error) record.push_back({"held_back_error", *conversion.held_back_error});
  for (const auto& [kind, list] : {std::pair("rescaled", &conversion.rescaled),
                                   {"widened", &conversion.widened},
                                   {"mended", &conversion.mended}}) {
    std::vector<std::string> names;
    for (const OnnxChange& change : *list) {
      console.log({{"event", kind},
                   {"node", change.node},
                   {"op", change.op},
                   {"layer", change.layer},
                   {"reason", change.reason}});
      names.push_back(change.node);
    }
    record.push_back({kind, names});
  }
  console.result(
      record,
      fmt::format("{}{}{}Wrote {}, with {:.1f}% of the arithmetic in {}. Its error against FP32 is {:.2g}{}.",
                  describe_changes("Rescaled", conversion.rescaled),
                  describe_changes("Mended the masks of", conversion.mended),
                  describe_changes("Widened", conversion.widened), out, std::floor(conversion.share * 10) / 10,
                  name_of(options.precision), conversion.error,
                  conversion.held_back_error
                      ? fmt::format(", and {:.2g} on the inputs that were held back", *conversion.held_back_error)
                      : ". None of the inputs could be held back from the search, so give more"));
}

}  // namespace mezzo
