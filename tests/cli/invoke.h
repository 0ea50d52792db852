#pragma once

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include <sstream>

#include "mezzo/tools/cli/command_line.h"

namespace mezzo {

struct Invocation {
  int code;
  std::string out;
  std::string err;

  // Fails the test unless every line of the output is JSON.
  nlohmann::json last_json() const {
    std::istringstream lines(out);
    nlohmann::json last;
    for (std::string line; std::getline(lines, line);) last = nlohmann::json::parse(line);
    return last;
  }
};

// Acts when a text is first written to it.
class Tripwire : public std::stringbuf {
 public:
  Tripwire(std::string text, std::function<void()> action) : text_(std::move(text)), action_(std::move(action)) {}

 private:
  int sync() override {
    if (action_ && view().find(text_) != std::string::npos) std::exchange(action_, nullptr)();
    return 0;
  }

  std::string text_;
  std::function<void()> action_;
};

inline Invocation invoke(const std::vector<std::string>& arguments, std::stringbuf& notices) {
  std::vector<const char*> argv = {"mezzo"};
  for (const std::string& argument : arguments) argv.push_back(argument.c_str());
  std::ostringstream out;
  std::ostream err(&notices);
  Console console(out, err, false);
  const int code = run_command_line(static_cast<int>(argv.size()), argv.data(), console);
  return {code, out.str(), notices.str()};
}

inline Invocation invoke(const std::vector<std::string>& arguments) {
  std::stringbuf notices;
  return invoke(arguments, notices);
}

// A few steps on tiny images.
inline Invocation train_briefly(std::vector<std::string> more) {
  more.insert(more.begin(), {"train", "--json", "--max-steps", "3", "--batch-size", "8", "--image-size", "4"});
  return invoke(more);
}

}  // namespace mezzo
