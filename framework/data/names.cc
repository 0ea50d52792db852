#include "mezzo/framework/data/names.h"

#include <fmt/format.h>
#include <utf8proc.h>

#include <fmt/ranges.h>
#include <algorithm>
#include <cstdlib>
#include <memory>
#include <utility>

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

std::string tidied(const std::string& text) {
  std::string result;
  bool owes_space = false;
  for (size_t at = 0, length = 0; at < text.size(); at += length) {
    int32_t code = 0;
    length = std::max<int64_t>(
        utf8proc_iterate(reinterpret_cast<const uint8_t*>(&text[at]), std::ssize(text) - at, &code), 1);
    const bool is_invisible = code == 0xAD || code == 0x200B || code == 0x200E || code == 0x200F || code == 0xFEFF;
    if (code == '\t' || (code > 0 && utf8proc_category(code) == UTF8PROC_CATEGORY_ZS)) {
      owes_space = !result.empty();
    } else if (!is_invisible) {
      result.append(std::exchange(owes_space, false) ? " " : "").append(text, at, length);
    }
  }
  return result;
}

std::vector<std::string> words_of(const std::string& name) {
  std::vector<std::string> words;
  unsigned char before = ' ';
  const auto kind_of = [](unsigned char c) {
    return std::isdigit(c) != 0 ? 1 : std::isalpha(c) != 0 || c > 127 ? 2 : 0;
  };
  for (const unsigned char c : name) {
    if (kind_of(c) != 0 && (kind_of(c) != kind_of(before) || (std::isupper(c) != 0 && std::islower(before) != 0)))
      words.emplace_back();
    if (kind_of(c) != 0) words.back() += static_cast<char>(std::tolower(c));
    before = c;
  }
  return words;
}

bool has_word(const std::string& name, const Vocabulary& vocabulary) {
  return std::ranges::any_of(words_of(name), [&](const std::string& word) { return vocabulary.contains(word); });
}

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
