#include "mezzo/tools/cli/config_file.h"
#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/text_format.h>

#include <cstring>
#include <fstream>

#include "mezzo/framework/runtime/require.h"
#include "mezzo/tools/cli/text_file.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;
namespace protobuf = google::protobuf;

constexpr std::streamsize kMaxConfigBytes = 1 << 20;

std::string read_text(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kMaxConfigBytes + 1, '\0');
  text.resize(file.read(text.data(), std::ssize(text)).gcount());
  require(file.is_open() && !file.bad(), "{}: {}", path.string(), std::strerror(errno));
  require(std::ssize(text) <= kMaxConfigBytes, "{}: a config may be at most 1 MiB", path.string());
  require(text.find('\0') == std::string::npos, "{}: it is not UTF-8 text; if it is UTF-16, save it as UTF-8",
          path.string());
  return text.starts_with("\xEF\xBB\xBF") ? text.substr(3) : text;
}

struct FirstError : protobuf::io::ErrorCollector {
  void RecordError(int line, protobuf::io::ColumnNumber column, absl::string_view message) override {
    if (text.empty()) text = fmt::format("{}:{}: {}", line + 1, column + 1, std::string(message));
  }

  std::string text;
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

}  // namespace

config::Run read_config(const fs::path& path) {
  config::Run run;
  FirstError error;
  protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  if (!parser.ParseFromString(read_text(path), &run)) fail("{}:{}", path.string(), error.text);
  return run;
}

void save_config(config::Run run) {
  const fs::path path = fs::path(run.out()) / "config.textproto";
  run.clear_out();
  spell_out_defaults(run);
  std::string text;
  protobuf::TextFormat::Printer printer;
  printer.SetUseUtf8StringEscaping(true);
  require<MachineError>(printer.PrintToString(run, &text), "protobuf cannot print the config");

  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  require(!error, "--out {}: {}", path.parent_path().string(), error.message());
  if (fs::exists(path)) {
    require(read_text(path) == text, "{} belongs to another run; choose another --out", path.string());
    return;
  }
  write_text(path, text);
}

}  // namespace mezzo
