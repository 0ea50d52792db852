#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace mezzo {

using CsvRow = std::vector<std::string>;

struct CsvTable {
  std::vector<CsvRow> rows;  // empty ones too
  char separator = ',';
};

// RFC 4180, as spreadsheets read it: a quote means something only at the start of a cell. Cells are trimmed, and the
// separator is a comma, a semicolon, a tab or a bar. Throws InvalidInput for a quote that is left open.
CsvTable read_csv(const std::filesystem::path& path);

// Quoted, and behind an apostrophe where a spreadsheet would take it for a formula.
std::string csv_text(const std::string& text);

}  // namespace mezzo
