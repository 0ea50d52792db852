#include "mezzo/vision/config_file.h"
#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>

#include <sstream>

#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/util/files.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;
namespace protobuf = google::protobuf;

struct FirstError : protobuf::io::ErrorCollector {
  void RecordError(int line, protobuf::io::ColumnNumber column, absl::string_view message) override {
    if (!cause.empty()) return;
    at_line = line + 1;
    cause = fmt::format("{}:{}: {}", at_line, column + 1, std::string(message));
  }

  int at_line = 0;
  std::string cause;
};

void spell_out_defaults(protobuf::Message& message) {
  const protobuf::Reflection& reflection = *message.GetReflection();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const protobuf::FieldDescriptor* field = message.GetDescriptor()->field(i);
    if (field->is_repeated()) continue;
    if (field->message_type() != nullptr) {
      spell_out_defaults(*reflection.MutableMessage(&message, field));
    } else if (field->has_default_value()) {
      std::string value;
      protobuf::TextFormat::PrintFieldValueToString(message, field, -1, &value);
      require<MachineError>(protobuf::TextFormat::ParseFieldValueFromString(value, field, &message),
                            "protobuf cannot read back {}", value);
    }
  }
}

// The parser often notices a fault at the next word, so a quote starts at the line before.
std::string quote(const std::string& text, int last_line) {
  constexpr size_t kMaxLength = 100;
  std::istringstream lines(text);
  std::string words;
  std::string line;
  for (int number = 1; number <= last_line && std::getline(lines, line); ++number) {
    std::istringstream parts(number + 1 >= last_line ? line : "");
    for (std::string word; parts >> word;) words += (words.empty() ? "" : " ") + word;
  }
  return printable(words.substr(words.size() - std::min(words.size(), kMaxLength)));
}

}  // namespace

config::Run parse_config(const std::string& given, const std::string& source) {
  const std::string text = replaced(replaced(given, "\r\n", "\n"), "\r", "\n");  // only this ends a comment
  config::Run run;
  FirstError error;
  protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  if (!parser.ParseFromString(text, &run)) fail("{}:{} Near: {}", source, error.cause, quote(text, error.at_line));
  return run;
}

config::Run read_config(const fs::path& path) { return parse_config(read_text(path, 1), path.string()); }

config::Run overridden(config::Run run, const config::Run& by) {
  if (by.has_image_size()) run.clear_image_width();
  if (by.mean_size() > 0) run.clear_mean();
  if (by.deviation_size() > 0) run.clear_deviation();
  run.MergeFrom(by);
  return run;
}

config::Run spelled_out(config::Run run) {
  run.clear_out();
  spell_out_defaults(run);
  return run;
}

std::string config_text(const config::Run& run) {
  std::string text;
  protobuf::TextFormat::Printer printer;
  const std::string names = run.data() + run.init() + run.freeze() + run.file_column() + run.label_column() +
                            run.split_column() + run.group_column();
  // A checkpoint's metadata must be UTF-8, which a path need not be.
  printer.SetUseUtf8StringEscaping(printable(names) == names);
  require<MachineError>(printer.PrintToString(spelled_out(run), &text), "protobuf cannot print the config");
  return text;
}

}  // namespace mezzo
