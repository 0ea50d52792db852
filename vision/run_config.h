#pragma once

#include <filesystem>
#include <memory>
#include <string>

namespace mezzo {

// The settings of an image run, as run_config.proto lists them. Those that are not given have their defaults.
class RunConfig {
 public:
  struct Fields;

  RunConfig();
  explicit RunConfig(Fields fields);
  // Protobuf text, such as `data: "flowers" epochs: 3`. These throw InvalidInput with the line and the cause.
  static RunConfig parse(const std::string& text);
  static RunConfig read(const std::filesystem::path& path);

  // With every default written in.
  std::string text() const;

  // Not part of the API.
  const Fields& fields() const { return *fields_; }

 private:
  std::shared_ptr<const Fields> fields_;
};

}  // namespace mezzo
