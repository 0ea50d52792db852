#include "mezzo/framework/runtime/util/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

namespace mezzo {

std::string escape_controls(std::string_view text, std::string_view kept) {
  std::string result;
  for (size_t i = 0; i < text.size(); ++i) {
    // UTF-8 writes the controls from 0x80 to 0x9F behind this byte.
    const bool is_high = text[i] == '\xC2' && i + 1 < text.size() && (text[i + 1] & 0xE0) == 0x80;
    const auto byte = static_cast<unsigned char>(text[is_high ? ++i : i]);
    const bool is_control = is_high || (std::iscntrl(byte) != 0 && kept.find(text[i]) == std::string_view::npos);
    result += is_control ? fmt::format("\\x{:02x}", byte) : std::string(1, text[i]);
  }
  return result;
}

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return text;
}

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  std::string result;
  size_t done = 0;
  for (size_t at = 0; (at = text.find(from, done)) != std::string::npos; done = at + from.size())
    result.append(text, done, at - done).append(to);
  return done == 0 ? std::move(text) : std::move(result.append(text, done));
}

std::string shell_quoted(const std::string& text) { return "'" + replaced(text, "'", "'\\''") + "'"; }

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace mezzo
