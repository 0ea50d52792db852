#include "mezzo/framework/data/csv.h"

#include <algorithm>
#include <iomanip>
#include <optional>
#include <sstream>

#include "mezzo/framework/runtime/util/files.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

// Takes the cell at the start of the text, up to what ends it. Nothing for a quote that is left open.
std::optional<std::string> take_cell(std::string_view& text, char separator) {
  const auto take_up_to = [&](size_t end) {
    return std::exchange(text, text.substr(std::min(end, text.size()))).substr(0, end);
  };
  take_up_to(text.find_first_not_of(' '));
  std::string cell;
  for (bool is_first = true; text.starts_with('"'); is_first = false) {
    const size_t close = text.find('"', 1);
    if (close == std::string_view::npos) return std::nullopt;
    cell += take_up_to(close).substr(is_first ? 1 : 0);  // of a doubled quote, the second stays
    take_up_to(1);
  }
  const std::string_view rest = take_up_to(text.find_first_of(std::string{separator, '\n'}));
  constexpr const char* kBlanks = " \t";
  if (cell.find('\n') != std::string::npos && rest.find_first_not_of(kBlanks) != std::string_view::npos)
    return std::nullopt;
  cell += rest;
  return cell.erase(0, cell.find_first_not_of(kBlanks)).erase(cell.find_last_not_of(kBlanks) + 1);
}

// Whether it got to the end.
bool take_rows(std::string_view text, size_t max_rows, CsvTable& into) {
  while (into.rows.size() < max_rows) {
    CsvRow& row = into.rows.emplace_back();
    for (char end = 0; end != '\n'; text.remove_prefix(text.empty() ? 0 : 1)) {
      std::optional<std::string> cell = take_cell(text, into.separator);
      if (!cell) return false;
      row.push_back(*std::move(cell));
      end = text.empty() ? '\n' : text.front();
    }
    if (text.empty()) break;
  }
  return true;
}

}  // namespace

CsvTable read_csv(const std::filesystem::path& path) {
  const std::string text = read_text(path, 256);
  const auto rows_split_by = [&](char separator) {
    CsvTable start{.separator = separator};
    take_rows(text, 1000, start);
    return std::ranges::count_if(start.rows, [](const CsvRow& row) { return row.size() > 1; });
  };
  CsvTable table{.separator = std::ranges::max({'\t', ';', ',', '|'}, {}, rows_split_by)};
  const bool is_whole = take_rows(text, SIZE_MAX, table);
  require(is_whole, "{}: row {} has a cell that starts with a quote, and does not end with one", path.string(),
          table.rows.size());
  return table;
}

std::string csv_text(const std::string& text) {
  const bool looks_like_formula = text.find_first_not_of(' ') == text.find_first_of("=+-@\t\r\n") &&
                                  text.find_first_not_of(' ') != std::string::npos;
  std::ostringstream out;
  out << std::quoted((looks_like_formula ? "'" : "") + text, '"', '"');
  return out.str();
}

}  // namespace mezzo
