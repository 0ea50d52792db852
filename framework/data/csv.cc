#include "mezzo/framework/data/csv.h"

#include <algorithm>
#include <boost/algorithm/string/trim.hpp>
#include <boost/tokenizer.hpp>
#include <iomanip>
#include <sstream>

#include "mezzo/framework/runtime/files.h"
#include "mezzo/framework/runtime/require.h"

namespace mezzo {
namespace {

// Boost escapes a quote where CSV doubles it. Text holds no zero, so that can be the escape.
const std::string kEscape(1, '\0');

std::vector<CsvRow> rows_of(const std::string& text, char separator, size_t limit = SIZE_MAX) {
  const boost::tokenizer cells(text, boost::escaped_list_separator<char>(kEscape, {separator, '\n'}, "\""));
  std::vector<CsvRow> rows(1);
  for (auto cell = cells.begin(); cell != cells.end() && rows.size() < limit; ++cell) {
    rows.back().push_back(*cell == "\"" ? "" : boost::trim_copy(*cell, std::locale::classic()));  // "" is an empty cell
    if (cell.base()[-1] == '\n') rows.emplace_back();
  }
  return rows;
}

}  // namespace

std::vector<CsvRow> read_csv(const std::filesystem::path& path) {
  const std::string text = replaced(read_text(path, 256) + '\n', "\"\"", kEscape + '"');
  const auto rows_split_by = [&](char separator) {
    return std::ranges::count_if(rows_of(text, separator, 1000), [](const CsvRow& row) { return row.size() > 1; });
  };
  return rows_of(text, std::ranges::max({'\t', ';', ',', '|'}, {}, rows_split_by));
}

std::string csv_text(const std::string& text) {
  const bool looks_like_formula = text.find_first_not_of(' ') == text.find_first_of("=+-@\t\r\n") &&
                                  text.find_first_not_of(' ') != std::string::npos;
  std::ostringstream out;
  out << std::quoted((looks_like_formula ? "'" : "") + text, '"', '"');
  return out.str();
}

}  // namespace mezzo
