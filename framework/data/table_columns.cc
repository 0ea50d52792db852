#include "mezzo/framework/data/table_columns.h"

#include <algorithm>
#include <set>
#include <span>

#include "mezzo/framework/data/folder_walk.h"
#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/require.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

bool names_labels(const std::string& name) {
  static const std::set<std::string> kNames = {"label", "labels", "class", "classes", "category", "target", "tags"};
  return kNames.contains(lower_case(name));
}

bool names_files(const std::string& name) {
  return std::ranges::any_of(std::array{"file", "image", "img", "path"},
                             [&](const char* word) { return lower_case(name).find(word) != std::string::npos; });
}

struct Place {
  size_t column;
  fs::path base;
};

// Those in which the most pictures are found.
std::vector<Place> likeliest_places(const std::vector<CsvRow>& rows, const fs::path& table, TableFiles& files) {
  constexpr size_t kSamples = 100;
  std::vector<Place> best;
  size_t most = 1;
  for (const fs::path& base : TableFiles::bases_for(table)) {
    for (size_t column = 0; column < rows.front().size(); ++column) {
      std::set<std::string> cells;
      // An odd step meets data in a table with an empty line after each row.
      for (size_t i = 0; i < rows.size(); i += rows.size() / kSamples | 1) cells.insert(rows[i][column]);
      const size_t found =
          std::ranges::count_if(cells, [&](const std::string& cell) { return !files.named(base, cell).empty(); });
      if (found > most) best.clear();
      if (found >= most) best.push_back({column, base});
      most = std::max(most, found);
    }
  }
  return best;
}

template <class Test>
void prefer(std::vector<Place>& places, Test test) {
  if (std::ranges::any_of(places, test)) std::erase_if(places, std::not_fn(test));
}

// Labels recur down a column, and the name of a column does not.
bool looks_like_data(std::span<const CsvRow> from_it_on) {
  constexpr size_t kRowsToCompare = 200;
  const CsvRow& row = from_it_on.front();
  const auto is_same = [](const std::string& a, const std::string& b) { return !a.empty() && a == b; };
  return std::ranges::any_of(from_it_on.first(std::min(from_it_on.size(), kRowsToCompare)), [&](const CsvRow& other) {
    return other != row && !std::ranges::equal(row, other, std::not_fn(is_same));
  });
}

// It lies above the first picture, below any title, and perhaps above rows whose files are missing.
std::optional<size_t> header_of(const std::vector<CsvRow>& rows, const Place& place, TableFiles& files) {
  std::optional<size_t> header;
  bool is_certain = false;
  for (size_t i = 0; i < rows.size() && files.named(place.base, rows[i][place.column]).empty(); ++i) {
    const CsvRow& row = rows[i];
    const std::string& cell = row[place.column];
    if (std::ssize(row) - std::ranges::count(row, "") < 2 || is_named_as_image(cell) ||
        cell.find_first_of("0123456789") != std::string::npos ||
        (header && looks_like_data(std::span(rows).subspan(i))))
      continue;
    const bool has_usual_name = names_files(cell) || std::ranges::any_of(row, names_labels);
    if (has_usual_name || !is_certain) header = i;
    is_certain = is_certain || has_usual_name;
  }
  return header;
}

Place choose_place(std::vector<Place> places, const CsvRow& names, const fs::path& table) {
  const auto folder_of = [](const Place& place) { return lower_case(place.base.filename()); };
  prefer(places, [&](const Place& place) { return names_files(names[place.column]); });
  prefer(places, [&](const Place& place) { return !names[place.column].empty(); });  // pandas numbers its rows
  prefer(places, [first = places.front().column](const Place& place) { return place.column == first; });
  prefer(places, [&](const Place& place) { return place.base == table.parent_path(); });
  const std::string own = lower_case(table.stem());
  for (const char* word : {"train", "val", "test"}) {
    if (own.find(word) != std::string::npos)
      prefer(places, [&](const Place& place) { return folder_of(place).find(word) != std::string::npos; });
  }
  require(places.size() == 1, "{}: its files are both in {} and in {}; write the folder before each name",
          table.string(), places.front().base.string(), places.back().base.string());
  return places.front();
}

}  // namespace

bool is_blank(const CsvRow& row) { return std::ranges::count(row, "") == std::ssize(row); }

std::optional<bool> truth_of(const std::string& cell) {
  static const std::map<std::string, bool> kValues = {{"0", false},     {"0.0", false}, {"0,0", false},
                                                      {"false", false}, {"", false},    {"1", true},
                                                      {"1.0", true},    {"1,0", true},  {"true", true}};
  const auto found = kValues.find(lower_case(cell));
  return found != kValues.end() ? std::optional(found->second) : std::nullopt;
}

std::optional<TablePart> part_named(const std::string& cell) {
  using enum TablePart;
  static const std::map<std::string, TablePart> kParts = {
      {"train", kTraining},        {"training", kTraining}, {"val", kValidation}, {"valid", kValidation},
      {"validation", kValidation}, {"dev", kValidation},    {"test", kTest},      {"testing", kTest}};
  const auto found = kParts.find(lower_case(cell));
  return found != kParts.end() ? std::optional(found->second) : std::nullopt;
}

TableColumns columns_of(const std::vector<CsvRow>& rows, const fs::path& table, TableFiles& files, bool is_list) {
  const std::vector<Place> places = likeliest_places(rows, table, files);
  require(!places.empty(), "{}: no column of it names pictures, in its own folder or in one beside it", table.string());
  const std::optional<size_t> header = header_of(rows, places.back(), files);
  TableColumns columns{header ? *header + 1 : 0, header ? rows[*header] : numbered_classes(rows.front().size())};
  const Place place = choose_place(places, columns.names, table);
  columns.file = place.column;
  columns.base = place.base;

  const auto all_cells = [&](size_t column, const auto& holds) {
    return std::ranges::all_of(std::span(rows).subspan(columns.first_row),
                               [&](const CsvRow& row) { return row[columns.file].empty() || holds(row[column]); });
  };
  std::vector<size_t> others;
  for (size_t column = 0; column < columns.names.size(); ++column) {
    const std::string& name = columns.names[column];
    if (column == columns.file || name.empty() || name.starts_with("Unnamed: ") ||
        (!header && all_cells(column, std::mem_fn(&std::string::empty))))
      continue;
    const bool is_split = lower_case(name) == "split" || (columns.names.size() > 2 && all_cells(column, part_named));
    if (is_split) columns.split = column;
    if (!is_split) others.push_back(column);
  }
  require(!others.empty(), "{}: it has files, but no column of labels", table.string());
  std::ranges::copy_if(others, std::back_inserter(columns.labels),
                       [&](size_t column) { return names_labels(columns.names[column]); });
  if (columns.labels.size() == 1) return columns;
  if (is_list && !header) others.erase(others.begin() + 1, others.end());
  columns.labels = others;
  CsvRow names;
  for (const size_t column : others) names.push_back(columns.names[column]);
  for (size_t i = columns.first_row; others.size() > 1 && i < rows.size(); ++i) {
    if (rows[i][columns.file].empty() || rows[i] == columns.names) continue;
    for (const size_t column : others) {
      if (truth_of(rows[i][column])) continue;
      fail(
          "{}: the labels could be in several columns: {}. Name one of them 'label', or keep only a column of 0 and 1 "
          "for each class; row {} has '{}' under {}",
          table.string(), first_few(names), i + 1, rows[i][column], columns.names[column]);
    }
  }
  return columns;
}

}  // namespace mezzo
