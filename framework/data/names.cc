#include "mezzo/framework/data/names.h"

#include <fmt/format.h>
#include <utf8proc.h>

#include <fmt/ranges.h>
#include <algorithm>
#include <cstdlib>
#include <memory>

namespace mezzo {
namespace {

// Null if the text is not UTF-8.
std::unique_ptr<char, void (*)(void*)> composed(const std::string& text) {
  return {reinterpret_cast<char*>(utf8proc_NFC(reinterpret_cast<const uint8_t*>(text.c_str()))), std::free};
}

}  // namespace

std::string printable(const std::string& text) {
  if (composed(text) && std::ranges::none_of(text, [](unsigned char byte) { return std::iscntrl(byte) != 0; }))
    return text;
  const std::string quoted = fmt::format("{:?}", text);
  return quoted.substr(1, quoted.size() - 2);
}

std::string class_name(const std::string& folder_name) { return composed(printable(folder_name)).get(); }

std::string first_few(const std::vector<std::string>& names) {
  const int64_t shown = std::min<int64_t>(std::ssize(names), 20);
  return fmt::format("{}{}", fmt::join(names.begin(), names.begin() + shown, ", "),
                     shown < std::ssize(names) ? fmt::format(" and {} more", std::ssize(names) - shown) : "");
}

std::vector<std::string> numbered_classes(size_t count) {
  std::vector<std::string> names(count);
  for (size_t i = 0; i < count; ++i) names[i] = std::to_string(i);
  return names;
}

}  // namespace mezzo
