#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace mezzo {

using CsvRow = std::vector<std::string>;

// Every row, empty ones too, with its cells trimmed. The separator is a comma, a semicolon, a tab or a bar.
std::vector<CsvRow> read_csv(const std::filesystem::path& path);

// Quoted, and behind an apostrophe where a spreadsheet would take it for a formula.
std::string csv_text(const std::string& text);

}  // namespace mezzo
