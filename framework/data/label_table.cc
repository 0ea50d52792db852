// Turns the rows of a label table into a set.

#include <algorithm>
#include <ranges>
#include <set>
#include <sstream>

#include "mezzo/framework/data/labels.h"
#include "mezzo/framework/data/names.h"
#include "mezzo/framework/data/readers.h"
#include "mezzo/framework/data/table_columns.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

namespace fs = std::filesystem;

struct Listed {
  std::string file;
  DataPart part;
  size_t row;  // from 1, as a spreadsheet counts
  std::string subject;
  std::set<std::string> labels;
  bool is_unlabelled = false;  // which is more than having none of the classes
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
      : path_(path.string()), options_(options), table_(read_csv(path)) {
    std::vector<CsvRow>& rows = table_.rows;
    const size_t width = std::ranges::max(rows, {}, &CsvRow::size).size();
    require(width > 1, "{}: it needs a column of files and one of labels, with a comma, a semicolon or a tab between",
            path_);
    require(width * rows.size() <= 200'000'000, "{}: it has {} rows of {} cells, and the limit is 200 million cells",
            path_, rows.size(), width);
    for (CsvRow& row : rows) row.resize(width);
    columns_ = find_header_and_files(rows, path, files_, options);
    assign_roles(columns_, rows, path, options, is_list);
    if (!is_list) options.notice(fmt::format("{}: {}", printable(path_), columns_.description()));
    for (size_t i = columns_.first_row; i < rows.size(); ++i) {
      if (columns_.is_data(rows[i])) take(rows[i], i + 1);
    }
    if (has_one_column()) settle_labels();
    pass_over_unlabelled();
  }

  Listing listing() {
    const bool has_validation = std::ranges::count(images_, DataPart::kValidation, &Listed::part) > 0;
    const DataPart held_out =
        options_.part == DataPart::kTest || !has_validation ? DataPart::kTest : DataPart::kValidation;
    const auto is_used = [&](const Listed& image) {
      return image.part == DataPart::kTraining || image.part == held_out;
    };
    std::set<std::string> names;
    for (const Listed& image : images_) {
      for (const std::string& label : image.labels) {
        if (is_used(image) || is_known(label)) names.insert(label);
      }
    }
    for (const size_t column : columns_.labels) {
      if (!has_one_column()) names.insert(columns_.names[column]);
    }
    require(!names.empty(), "{}: no row has a label", path_);

    Listing listing{.classes = {names.begin(), names.end()}};
    if (columns_.group) listing.source_of_subjects = "the column " + columns_.names[*columns_.group];
    LabelSets& sets = listing.images.label_sets = {is_multi_label() ? std::ssize(names) : 0};
    std::map<std::vector<int32_t>, int32_t> place_of_set;
    for (const Listed& image : images_ | std::views::filter(is_used)) {
      std::vector<int32_t> labels;
      labels.reserve(image.labels.size());
      for (const std::string& name : image.labels)
        labels.push_back(std::ranges::lower_bound(listing.classes, name) - listing.classes.begin());
      if (sets.classes > 0 && place_of_set.emplace(labels, sets.sets.size()).second) sets.sets.push_back(labels);
      listing.images.files.push_back(image.file);
      listing.images.labels.push_back(sets.classes > 0 ? place_of_set[labels] : labels.front());
      listing.entries.push_back({image.part == held_out, image.subject});
    }
    return listing;
  }

 private:
  bool has_one_column() const { return columns_.labels.size() == 1; }
  bool is_known(const std::string& label) const { return known_.contains(label); }
  bool is_multi_label() const {
    return options_.multi_label ||
           std::ranges::any_of(images_, [](const Listed& image) { return image.labels.size() > 1; });
  }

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

  // Two ditto marks, or an opening quote and a later 5", make one cell of the rows between them.
  void require_no_rows_in(const std::string& cell, size_t column, size_t number) {
    if (cell.find('\n') == std::string::npos) return;
    std::istringstream lines(cell.substr(cell.find('\n')));
    const auto is_a_row = [&](const std::string& line) {
      std::istringstream pieces(line);
      CsvRow row;
      for (std::string piece; std::getline(pieces, piece, table_.separator);) row.push_back(piece);
      return row.size() >= std::max<size_t>({column, columns_.file + 1, 2}) &&
             !files_.named(columns_.base, row[columns_.file]).empty();
    };
    bool holds_rows = false;
    for (std::string line; !holds_rows && std::getline(lines, line);) holds_rows = is_a_row(line);
    const bool is_one_line = column == columns_.file || column == columns_.labels.front();
    require(!holds_rows && !is_one_line, "{}: row {} has a quote that is not closed on its line", path_, number);
  }

  void take_flags(const CsvRow& row, Listed& image) const {
    const auto says_nothing = [&](size_t column) {
      return row[column].empty() || marks_missing(row[column]) || row[column] == "-1" || row[column] == "-1.0";
    };
    const auto is_empty = [&](size_t column) { return row[column].empty(); };
    if (std::ranges::all_of(columns_.labels, says_nothing)) {
      image.is_unlabelled = image.part == DataPart::kTest || !std::ranges::all_of(columns_.labels, is_empty);
      return;
    }
    for (const size_t column : columns_.labels) {
      const std::optional<bool> truth = truth_of(row[column]);
      require(truth.has_value(), "{}: row {} has '{}' under {}, which is a class's column of 0 and 1", path_, image.row,
              row[column], columns_.names[column]);
      if (*truth) image.labels.insert(columns_.names[column]);
    }
  }

  void take(const CsvRow& row, size_t number) {
    for (size_t column = 0; column < row.size(); ++column) require_no_rows_in(row[column], column, number);
    for (size_t end = columns_.names.size(); end > 0 && columns_.names[end - 1].empty(); --end)
      require(row[end - 1].empty(),
              "{}: row {} has more cells than the header; put quotes around a cell that holds the separator", path_,
              number);
    const std::optional<DataPart> part = columns_.part_of(row);
    require(part.has_value(), "{}: the split of row {} is '{}'; use {}, or pass --split-column none", path_, number,
            row[columns_.split.value_or(0)], columns_.marked_part ? "true or false" : "train, val or test");

    Listed& image = images_.emplace_back(file_of(row[columns_.file], number), *part, number);
    if (columns_.group && !marks_missing(row[*columns_.group])) image.subject = key_of_label(row[*columns_.group]);
    if (!has_one_column()) return take_flags(row, image);
    if (const std::string& cell = row[columns_.labels.front()]; !cell.empty()) image.labels.insert(class_name(cell));
  }

  Spellings spellings(const std::function<bool(DataPart)>& counts = [](DataPart) { return true; }) const {
    Spellings all;
    for (const Listed& image : images_) {
      for (const std::string& label : image.labels) {
        if (counts(image.part)) ++all[label];
      }
    }
    return all;
  }

  // What fills the rows of a test part whose labels are kept secret.
  std::set<std::string> placeholders() const {
    std::set<std::string> trained;
    for (const auto& [label, count] : spellings([](DataPart part) { return part == DataPart::kTraining; }))
      trained.insert(key_of_label(label));
    const Spellings tested = spellings([](DataPart part) { return part == DataPart::kTest; });
    std::set<std::string> found;
    for (const auto& [label, count] : spellings()) {
      const bool fills_tests = tested.size() == 1 && tested.contains(label) && !options_.multi_label;
      if (!trained.empty() && !trained.contains(key_of_label(label)) && !is_known(label) &&
          (fills_tests || key_of_label(label) == "-1"))
        found.insert(label);
    }
    return found;
  }

  void settle_labels() {
    std::set<std::string> missing = missing_labels(spellings(), options_);
    missing.merge(placeholders());
    for (Listed& image : images_) {
      image.is_unlabelled = std::erase_if(image.labels, [&](const auto& label) { return missing.contains(label); }) > 0;
    }
    if (!missing.empty())
      options_.notice(fmt::format("Taking {} for a missing label", first_few({missing.begin(), missing.end()})));
    split_cells();
    const std::map<std::string, std::string> classes = classes_of_spellings(spellings(), true, options_);
    for (Listed& image : images_) {
      for (const std::string& label : std::exchange(image.labels, {})) image.labels.insert(classes.at(label));
    }
    const std::string why = why_no_classes(spellings(), !options_.label_column.empty());
    require(why.empty() || !known_.empty(), "{}: {} holds {}. Mezzo learns classes; give it a column of those", path_,
            columns_.names[columns_.labels.front()], why);
  }

  // An image may have a row for each of its labels.
  void join_rows() {
    std::map<std::pair<std::string, DataPart>, size_t> place_of_file;
    for (Listed& row : std::exchange(images_, {})) {
      const auto [place, is_new] = place_of_file.try_emplace({row.file, row.part}, images_.size());
      Listed& image = is_new ? images_.emplace_back(row) : images_[place->second];
      image.labels.merge(row.labels);
      image.is_unlabelled = image.is_unlabelled && row.is_unlabelled;
      require(options_.multi_label || !has_one_column() || image.labels.size() <= 1,
              "{}: rows {} and {} give {} different labels; if an image may have several, use --multi-label", path_,
              image.row, row.row, row.file);
    }
  }

  // With several labels to an image, having none is an answer too, unless a whole held-out part gives it.
  void pass_over_unlabelled() {
    join_rows();
    std::set<DataPart> labelled = {DataPart::kTraining};
    for (const Listed& image : images_) {
      if (!image.labels.empty()) labelled.insert(image.part);
    }
    const size_t count = std::erase_if(images_, [&, several = is_multi_label()](const Listed& image) {
      return image.labels.empty() && (!several || image.is_unlabelled || !labelled.contains(image.part));
    });
    if (count > 0)
      options_.notice(fmt::format("Passing over rows of {} that have no label: {}", printable(path_), count));
  }

  // A space parts labels only where nothing else does, since a name may hold one.
  void split_cells() {
    std::set<std::string> cells;
    for (const Listed& image : images_) cells.insert(image.labels.begin(), image.labels.end());
    const auto some_cell_has = [&](char c) {
      return std::ranges::any_of(cells, [c](const std::string& cell) { return cell.find(c) != std::string::npos; });
    };
    std::map<std::string_view, const Listed*> first_rows;
    const bool has_a_row_per_label = std::ranges::any_of(images_, [&](const Listed& image) {
      return first_rows.try_emplace(image.file, &image).first->second->labels != image.labels;
    });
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
  std::set<std::string_view> known_{options_.classes.begin(), options_.classes.end()};
  CsvTable table_;
  TableFiles files_;
  TableColumns columns_;
  std::vector<Listed> images_;
};

}  // namespace

bool is_named_as_table(const fs::path& path) {
  const std::string extension = lower_case(path.extension());
  return extension == ".csv" || extension == ".tsv" || extension == ".txt";
}

Listing read_label_table(const fs::path& table, const DatasetOptions& options, bool is_list) {
  return LabelTable(table, options, is_list).listing();
}

}  // namespace mezzo
