#pragma once

#include <string>
#include <string_view>

namespace mezzo {

// With control characters, but for those in `kept`, as escapes: a name in a message must not steer the terminal.
std::string escape_controls(std::string_view text, std::string_view kept = "");

// Of ASCII letters.
std::string lower_case(std::string text);
std::string replaced(std::string text, std::string_view from, std::string_view to);
// As one word for a shell.
std::string shell_quoted(const std::string& text);

// Empty for a variable that is not set.
std::string environment_variable(const char* name);

}  // namespace mezzo
