#pragma once

#include <set>
#include <string>
#include <vector>

namespace mezzo {

// The text itself, unless it has control characters or is not UTF-8. Then those bytes are written as escapes.
std::string printable(const std::string& text);

// Printable and in Unicode's composed form, because macOS stores "é" as two characters and Windows as one.
std::string class_name(const std::string& folder_name);

// As it reads: any run of spaces of any kind is one plain space, the ends have none, and invisible marks are gone.
std::string tidied(const std::string& text);

// The lower-case words of a name: "isValid_2" has "is", "valid" and "2".
std::vector<std::string> words_of(const std::string& name);
using Vocabulary = std::set<std::string_view>;
bool has_word(const std::string& name, const Vocabulary& vocabulary);

// "a, b, c", or the first twenty and how many more there are.
std::string first_few(const std::vector<std::string>& names);

// "0", "1" and so on.
std::vector<std::string> numbered_classes(size_t count);

}  // namespace mezzo
