// Turns the rows of a label table into a set.

#include <algorithm>
#include <set>
#include <sstream>

#include "mezzo/framework/data/names.h"
#include "mezzo/framework/data/readers.h"
#include "mezzo/framework/data/table_columns.h"
#include "mezzo/framework/runtime/require.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

struct Listed {
  std::string file;
  TablePart part;
  std::set<std::string> labels;
  size_t row;  // from 1, as a spreadsheet counts
};

std::set<std::string> pieces_of(const std::string& cell, char separator) {
  std::set<std::string> pieces;
  std::istringstream text(cell);
  for (std::string piece; std::getline(text, piece, separator);) {
    constexpr const char* kAround = " []'\"";  // pandas writes a list as ['a', 'b']
    piece.erase(0, piece.find_first_not_of(kAround)).erase(piece.find_last_not_of(kAround) + 1);
    if (!piece.empty()) pieces.insert(piece);
  }
  return pieces;
}

class LabelTable {
 public:
  LabelTable(const fs::path& path, const DatasetOptions& options, bool is_list)
      : path_(path.string()), options_(options), rows_(read_csv(path)) {
    const size_t width = std::ranges::max(rows_, {}, &CsvRow::size).size();
    require(width > 1, "{}: it needs a column of files and one of labels, with a comma, a semicolon or a tab between",
            path_);
    require(width * rows_.size() <= 200'000'000, "{}: it has {} rows of {} cells, and the limit is 200 million cells",
            path_, rows_.size(), width);
    for (CsvRow& row : rows_) row.resize(width);
    columns_ = columns_of(rows_, path, files_, is_list);
    for (size_t i = columns_.first_row; i < rows_.size(); ++i) {
      if (!is_blank(rows_[i]) && rows_[i] != columns_.names) take(rows_[i], i + 1);
    }
    if (columns_.labels.size() == 1) split_cells();
  }

  Dataset dataset() {
    const auto has_several = [](const Listed& image) { return image.labels.size() > 1; };
    const bool is_multi_label = options_.multi_label || std::ranges::any_of(images_, has_several);
    if (!is_multi_label) {
      const size_t count = std::erase_if(images_, [](const Listed& image) { return image.labels.empty(); });
      if (count > 0)
        options_.notice(fmt::format("Passing over rows of {} that have no label: {}", printable(path_), count));
    }
    std::set<std::string> names;
    for (const Listed& image : images_) names.insert(image.labels.begin(), image.labels.end());
    for (const size_t column : columns_.labels) {
      if (columns_.labels.size() > 1) names.insert(class_name(columns_.names[column]));
    }
    require(!names.empty(), "{}: no row has a label", path_);

    Dataset data{.classes = {names.begin(), names.end()}};
    const bool has_validation = std::ranges::count(images_, TablePart::kValidation, &Listed::part) > 0;
    LabelSets sets{is_multi_label ? std::ssize(names) : 0};
    std::map<std::vector<int32_t>, int32_t> place_of_set;
    for (const Listed& image : images_) {
      if (image.part == TablePart::kTest && has_validation) continue;
      std::vector<int32_t> labels;
      labels.reserve(image.labels.size());
      for (const std::string& name : image.labels)
        labels.push_back(std::ranges::lower_bound(data.classes, name) - data.classes.begin());
      if (is_multi_label && place_of_set.emplace(labels, sets.sets.size()).second) sets.sets.push_back(labels);
      ImageSet& into = image.part == TablePart::kTraining ? data.train : data.validation;
      into.files.push_back(image.file);
      into.labels.push_back(is_multi_label ? place_of_set[labels] : labels.front());
    }
    data.train.label_sets = data.validation.label_sets = sets;
    return data;
  }

 private:
  std::string file_of(const std::string& cell, size_t number) {
    require(!cell.empty(), "{}: row {} has no file", path_, number);
    const std::vector<std::string> found = files_.named(columns_.base, cell);
    if (found.size() > 1) fail("{}: row {} could mean {} or {}", path_, number, found[0], found[1]);
    if (!found.empty()) return found.front();
    const fs::path path = columns_.base / cell;
    std::error_code missing;
    require(options_.skip_bad_files || fs::exists(path, missing),
            "{}: row {} names {}, which is not there; --skip-bad-files leaves such rows out", path_, number,
            path.string());
    return path;
  }

  void take(const CsvRow& row, size_t number) {
    for (const size_t column : {columns_.file, columns_.labels.front()})
      require(row[column].find('\n') == std::string::npos, "{}: row {} has a quote that is not closed on its line",
              path_, number);
    for (size_t end = columns_.names.size(); end > 0 && columns_.names[end - 1].empty(); --end)
      require(row[end - 1].empty(),
              "{}: row {} has more cells than the header; put quotes around a cell that holds the separator", path_,
              number);
    const std::optional<TablePart> part = columns_.split ? part_named(row[*columns_.split]) : TablePart::kTraining;
    require(part.has_value(), "{}: the split of row {} is '{}'; use train, val or test", path_, number,
            row[columns_.split.value_or(0)]);

    const std::string file = file_of(row[columns_.file], number);
    const auto [place, is_new] = place_of_file_.try_emplace({file, *part}, images_.size());
    Listed& image =
        is_new ? images_.emplace_back(file, *part, std::set<std::string>(), number) : images_[place->second];
    const bool has_one_column = columns_.labels.size() == 1;
    for (const size_t column : columns_.labels) {
      if (has_one_column ? !row[column].empty() : *truth_of(row[column]))
        image.labels.insert(class_name(has_one_column ? row[column] : columns_.names[column]));
    }
    require(options_.multi_label || !has_one_column || image.labels.size() <= 1,
            "{}: rows {} and {} give {} different labels; if an image may have several, use --multi-label", path_,
            image.row, number, file);
  }

  // A space parts labels only where nothing else does, since a name may hold one.
  void split_cells() {
    std::set<std::string> cells;
    for (const Listed& image : images_) cells.insert(image.labels.begin(), image.labels.end());
    const auto some_cell_has = [&](char c) {
      return std::ranges::any_of(cells, [c](const std::string& cell) { return cell.find(c) != std::string::npos; });
    };
    const bool has_a_row_per_label =
        std::ranges::any_of(images_, [](const Listed& image) { return image.labels.size() > 1; });
    const std::string_view separators = has_a_row_per_label ? ";|" : ";|, ";
    const auto separator = std::ranges::find_if(separators, some_cell_has);
    if (separator == separators.end()) return;
    if (!options_.multi_label) {
      const auto joins_labels = [&](const std::string& cell) {
        const std::set<std::string> pieces = pieces_of(cell, *separator);
        return pieces.size() > 1 && (*separator == ';' || *separator == '|' || std::ranges::includes(cells, pieces));
      };
      if (const auto cell = std::ranges::find_if(cells, joins_labels); cell != cells.end())
        options_.notice(fmt::format("Warning: '{}' is taken as one class; if it is several, use --multi-label", *cell));
      return;
    }
    for (Listed& image : images_) {
      for (const std::string& cell : std::exchange(image.labels, {})) image.labels.merge(pieces_of(cell, *separator));
    }
  }

  std::string path_;
  const DatasetOptions& options_;
  std::vector<CsvRow> rows_;
  TableFiles files_;
  TableColumns columns_;
  std::vector<Listed> images_;
  std::map<std::pair<std::string, TablePart>, size_t> place_of_file_;
};

}  // namespace

bool is_named_as_table(const fs::path& path) {
  const std::string extension = lower_case(path.extension());
  return extension == ".csv" || extension == ".tsv" || extension == ".txt";
}

Dataset read_label_table(const fs::path& table, const DatasetOptions& options, bool is_list) {
  return LabelTable(table, options, is_list).dataset();
}

}  // namespace mezzo
