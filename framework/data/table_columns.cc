#include "mezzo/framework/data/table_columns.h"

#include <algorithm>
#include <set>
#include <span>

#include "mezzo/framework/data/folder_walk.h"
#include "mezzo/framework/data/labels.h"
#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

bool names_files(const std::string& name) {
  return std::ranges::any_of(std::array{"file", "image", "img", "path", "photo", "picture"},
                             [&](const char* word) { return lower_case(name).find(word) != std::string::npos; });
}

struct Place {
  size_t column;
  fs::path base;
  size_t found;
};

// Those in which pictures are found, the most first.
std::vector<Place> likely_places(const std::vector<CsvRow>& rows, const fs::path& table, TableFiles& files) {
  constexpr size_t kSamples = 100;
  std::vector<Place> places;
  for (const fs::path& base : TableFiles::bases_for(table)) {
    for (size_t column = 0; column < rows.front().size(); ++column) {
      std::set<std::string> cells;
      // An odd step meets data in a table with an empty line after each row.
      for (size_t i = 0; i < rows.size(); i += rows.size() / kSamples | 1) cells.insert(rows[i][column]);
      const size_t found =
          std::ranges::count_if(cells, [&](const std::string& cell) { return !files.named(base, cell).empty(); });
      if (found > 0) places.push_back({column, base, found});
    }
  }
  std::ranges::stable_sort(places, std::greater(), &Place::found);
  return places;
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
        (cell.find_first_of("0123456789") != std::string::npos && !names_row_numbers(cell)) ||
        (header && looks_like_data(std::span(rows).subspan(i))))
      continue;
    const bool has_usual_name = names_files(cell) || std::ranges::any_of(row, names_labels);
    if (has_usual_name || !is_certain) header = i;
    is_certain = is_certain || has_usual_name;
  }
  return header;
}

// It goes 0, 1, 2 or 1, 2, 3.
bool counts_rows(std::span<const CsvRow> data, size_t column) {
  int64_t next = !data.empty() && data.front()[column] == "1" ? 1 : 0;
  return std::ranges::all_of(
      data, [&](const CsvRow& row) { return row[column].empty() || row[column] == std::to_string(next++); });
}

// Row numbers and labels such as 0 and 1 name pictures too, where the files are 0.png and on.
void choose_column(std::vector<Place>& places, const TableColumns& columns, const std::vector<CsvRow>& rows,
                   const fs::path& table, TableFiles& files) {
  const std::span data = std::span(rows).subspan(columns.first_row);
  const auto by_name = [&](const auto& holds) {
    prefer(places, [&](const Place& place) { return holds(columns.names[place.column]); });
  };
  const auto by_share = [&](size_t parts) {
    prefer(places, [&, most = places.front().found](const Place& place) { return parts * place.found >= most; });
  };
  by_name(std::not_fn(names_labels));
  by_share(4);
  prefer(places, [&](const Place& place) {
    return std::ranges::any_of(data, [&](const CsvRow& row) { return is_named_as_image(row[place.column]); });
  });
  by_name(std::not_fn(names_row_numbers));
  by_name(names_files);
  by_name([](const std::string& name) { return lower_case(name) == "id" || lower_case(name) == "name"; });
  by_share(1);
  if (columns.header.empty()) prefer(places, [&](const Place& place) { return !counts_rows(data, place.column); });

  // A name beside its path is no doubt.
  const Place first = places.front();
  for (const Place& other : places) {
    const auto agrees = [&](const CsvRow& row) {
      return files.named(first.base, row[first.column]) == files.named(other.base, row[other.column]);
    };
    require(other.column == first.column || other.base != first.base || columns.header.empty() ||
                std::ranges::all_of(data, agrees),
            "{}: both {} and {} name pictures; say which with --file-column", table.string(),
            columns.names[first.column], columns.names[other.column]);
  }
  std::erase_if(places, [&](const Place& place) { return place.column != first.column; });
}

fs::path choose_base(std::vector<Place> places, const fs::path& table) {
  const auto folder_of = [](const Place& place) { return lower_case(place.base.filename()); };
  prefer(places, [most = places.front().found](const Place& place) { return place.found == most; });
  prefer(places, [&](const Place& place) { return place.base == table.parent_path(); });
  const std::string own = lower_case(table.stem());
  for (const char* word : {"train", "val", "test"}) {
    if (own.find(word) != std::string::npos)
      prefer(places, [&](const Place& place) { return folder_of(place).find(word) != std::string::npos; });
  }
  require(places.size() == 1, "{}: its files are both in {} and in {}; write the folder before each name",
          table.string(), places.front().base.string(), places.back().base.string());
  return places.front().base;
}

}  // namespace

bool names_labels(const std::string& name) {
  static const Vocabulary kNames = {"label", "labels", "class", "classes", "category", "target", "tags"};
  return kNames.contains(lower_case(name));
}

bool names_row_numbers(const std::string& name) {
  static const Vocabulary kNames = {"",          "index", "idx", "level0", "row", "rowid", "rowno", "rownum",
                                    "rownumber", "line",  "no",  "nr",     "sno", "slno",  "srno"};
  const std::string joined = fmt::to_string(fmt::join(words_of(name), ""));
  return kNames.contains(joined) || joined.starts_with("unnamed");
}

std::optional<bool> truth_of(const std::string& cell) {
  static const Vocabulary kTrue = {"true", "yes", "y", "t", "wahr", "vrai"};
  static const Vocabulary kFalse = {"false", "no", "n", "f", "falsch", "faux", ""};
  if (const std::optional<double> number = number_in(cell); number == 0 || number == 1) return number == 1;
  const std::string word = lower_case(cell);
  return kTrue.contains(word) || kFalse.contains(word) ? std::optional(kTrue.contains(word)) : std::nullopt;
}

std::optional<DataPart> part_named(const std::string& word) {
  using enum DataPart;
  static const std::map<std::string, DataPart> kParts = {
      {"train", kTraining}, {"training", kTraining},     {"val", kValidation},        {"valid", kValidation},
      {"dev", kValidation}, {"validation", kValidation}, {"eval", kValidation},       {"holdout", kValidation},
      {"test", kTest},      {"testing", kTest},          {"publictest", kValidation}, {"privatetest", kTest}};
  const auto found = kParts.find(lower_case(tidied(word)));
  return found != kParts.end() ? std::optional(found->second) : std::nullopt;
}

bool TableColumns::is_data(const CsvRow& row) const {
  return std::ranges::count(row, "") < std::ssize(row) && row != header;
}

std::optional<DataPart> TableColumns::part_of(const CsvRow& row) const {
  if (!split) return DataPart::kTraining;
  if (!marked_part) return part_named(row[*split]);
  const std::optional<bool> is_marked = truth_of(row[*split]);
  if (!is_marked) return std::nullopt;
  return *is_marked ? marked_part : marked_part == DataPart::kTraining ? DataPart::kValidation : DataPart::kTraining;
}

std::string TableColumns::description() const {
  const auto named = [&](const std::vector<size_t>& columns) {
    CsvRow all;
    for (const size_t column : columns)
      all.push_back(names[column].empty() ? fmt::format("column {}", column + 1) : printable(names[column]));
    return first_few(all);
  };
  return fmt::format("files from {}; labels from {}{}{}{}", named({file}), named(labels),
                     split ? "; the split from " + named({*split}) : "",
                     group ? "; subjects from " + named({*group}) : "",
                     unused.empty() ? "" : ". Not used: " + named(unused));
}

size_t column_named(const std::string& name, const TableColumns& columns, const fs::path& table,
                    std::string_view flag) {
  const CsvRow& names = columns.names;
  auto found = std::ranges::find(names, class_name(tidied(name)));
  if (found == names.end()) found = std::ranges::find(names, lower_case(class_name(tidied(name))), lower_case);
  require(found != names.end(), "{}: it has no column '{}'; give {} one of {}", table.string(), name, flag,
          first_few(names));
  return found - names.begin();
}

TableColumns find_header_and_files(const std::vector<CsvRow>& rows, const fs::path& table, TableFiles& files,
                                   const DatasetOptions& options) {
  std::vector<Place> places = likely_places(rows, table, files);
  require(!places.empty(), "{}: no column of it names pictures, in its own folder or in one beside it", table.string());
  TableColumns columns;
  for (const Place& place : places) {
    if (2 * place.found < places.front().found || !columns.header.empty()) break;
    if (const std::optional<size_t> header = header_of(rows, place, files)) columns = {*header + 1, rows[*header]};
  }
  for (size_t column = 0; column < rows.front().size(); ++column)
    columns.names.push_back(columns.header.empty() ? fmt::format("column {}", column + 1)
                                                   : class_name(tidied(columns.header[column])));
  if (options.file_column.empty()) {
    choose_column(places, columns, rows, table, files);
  } else {
    const size_t given = column_named(options.file_column, columns, table, "--file-column");
    std::erase_if(places, [&](const Place& place) { return place.column != given; });
    require(!places.empty(), "{}: its column {} names no pictures", table.string(), columns.names[given]);
  }
  columns.file = places.front().column;
  columns.base = choose_base(places, table);
  return columns;
}

}  // namespace mezzo
