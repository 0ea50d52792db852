// Tells a table's split, labels and subjects from its other columns, by their names and their content.

#include <algorithm>
#include <ranges>
#include <span>
#include <sstream>

#include "mezzo/framework/data/labels.h"
#include "mezzo/framework/data/names.h"
#include "mezzo/framework/data/table_columns.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

const Vocabulary kPeople = {"patient",     "patientid", "pid",    "subject",   "subjectid", "subj",
                            "participant", "person",    "donor",  "mrn",       "user",      "speaker",
                            "individual",  "writer",    "driver", "volunteer", "identity"};
const Vocabulary kSeries = {"group",   "case",     "study",  "lesion", "specimen", "slide", "video", "clip",
                            "session", "sequence", "series", "scene",  "track",    "id",    "uid",   "uuid"};
const Vocabulary kNotes = {"remark",  "remarks",   "note",      "notes",        "comment",   "comments", "description",
                           "caption", "source",    "url",       "link",         "license",   "licence",  "author",
                           "date",    "time",      "timestamp", "width",        "height",    "size",     "fold",
                           "kfold",   "annotator", "reviewer",  "photographer", "confidence"};

class Roles {
 public:
  Roles(TableColumns& columns, const std::vector<CsvRow>& rows, const std::filesystem::path& table,
        const DatasetOptions& options)
      : columns_(columns), table_(table), options_(options), cells_(columns.names.size()) {
    for (const CsvRow& row : std::span(rows).subspan(columns.first_row)) {
      if (!columns.is_data(row) || row[columns.file].empty()) continue;
      rows_.push_back(&row);
      for (size_t column = 0; column < row.size(); ++column) {
        if (!row[column].empty()) ++cells_[column][row[column]];
      }
    }
    for (size_t column = 0; column < cells_.size(); ++column) {
      if (column != columns.file && (!cells_[column].empty() || is_known_class(column))) left_.push_back(column);
    }
  }

  void assign(bool is_list) {
    const std::vector<size_t> given_labels = given_label_columns();
    for (const size_t column : given_labels) std::erase(left_, column);
    if (is_given(options_.group_column)) columns_.group = take(named(options_.group_column, "--group-column"));
    find_split(!given_labels.empty());
    columns_.labels = !given_labels.empty() ? given_labels : find_labels(is_list);
    for (const size_t column : columns_.labels) take(column);
    if (options_.group_column.empty() && !is_list) find_group();
    columns_.unused = left_;
  }

 private:
  static bool is_given(const std::string& name) { return !name.empty() && name != kNoColumn; }
  size_t named(const std::string& name, std::string_view flag) const {
    return column_named(name, columns_, table_, flag);
  }
  size_t take(size_t column) {
    std::erase(left_, column);
    return column;
  }
  const std::string& name_of(size_t column) const { return columns_.names[column]; }
  int64_t distinct(size_t column) const { return std::ssize(cells_[column]); }

  template <class Test>
  int64_t count_cells(size_t column, Test holds) const {
    int64_t count = 0;
    for (const auto& [cell, times] : cells_[column]) count += holds(cell) ? times : 0;
    return count;
  }
  int64_t filled(size_t column) const { return count_cells(column, std::not_fn(marks_missing)); }

  template <class Test>
  std::vector<size_t> those(std::vector<size_t> columns, Test holds) const {
    std::erase_if(columns, [&](size_t column) { return !holds(column); });
    return columns;
  }

  bool is_known_class(size_t column) const {
    return !columns_.header.empty() && std::ranges::count(options_.classes, name_of(column)) > 0;
  }

  // A stray cell does not make it something else, and is named when its row is read.
  bool is_flag(size_t column) const {
    const int64_t truths = count_cells(column, [](const std::string& cell) { return truth_of(cell).has_value(); });
    const int64_t others = count_cells(column, [](const std::string& cell) {
      return !truth_of(cell) && !marks_missing(cell) && cell != "-1" && cell != "-1.0";
    });
    return truths > 0 && 50 * others <= truths;
  }

  // Whether each value of the first comes with one value of the second.
  bool determines(size_t first, size_t second) const {
    std::map<std::string_view, std::string_view> seen;
    return std::ranges::all_of(rows_, [&](const CsvRow* row) {
      const std::string& value = (*row)[second];
      return (*row)[first].empty() || value.empty() || seen.try_emplace((*row)[first], value).first->second == value;
    });
  }

  std::vector<size_t> given_label_columns() const {
    const std::string& names = options_.label_column;
    if (std::ranges::count(columns_.names, names) > 0 && !names.empty()) return {named(names, "--label-column")};
    std::vector<size_t> all;
    std::istringstream pieces(names);
    for (std::string name; std::getline(pieces, name, ',');) all.push_back(named(name, "--label-column"));
    return all;
  }

  // For is_valid, isTrain, in_test_set and the like. "train" alone may be the vehicle.
  std::optional<DataPart> part_marked_by(size_t column) const {
    static const Vocabulary kFillers = {"is", "in", "for", "use", "set", "image", "split", "data", "flag"};
    std::vector<std::string> words = words_of(name_of(column));
    const bool is_bare = std::erase_if(words, [](const std::string& word) { return kFillers.contains(word); }) == 0;
    const std::optional<DataPart> part = words.size() == 1 ? part_named(words.front()) : std::nullopt;
    const bool has_labels = std::ranges::any_of(left_, [&](size_t other) { return names_labels(name_of(other)); });
    return is_flag(column) && (!is_bare || part != DataPart::kTraining || has_labels) ? part : std::nullopt;
  }

  void find_split(bool has_labels) {
    if (is_given(options_.split_column)) {
      const size_t column = *(columns_.split = take(named(options_.split_column, "--split-column")));
      if (is_flag(column)) columns_.marked_part = part_marked_by(column).value_or(DataPart::kValidation);
      return;
    }
    if (left_.size() < (has_labels ? 1 : 2)) return;
    const std::vector<size_t> of_words = those(left_, [&](size_t column) {
      return lower_case(name_of(column)) == "split" ||
             (!cells_[column].empty() &&
              count_cells(column, [](const std::string& cell) { return !part_named(cell); }) == 0);
    });
    const std::vector<size_t> of_marks =
        those(left_, [&](size_t column) { return part_marked_by(column) && !is_known_class(column); });
    if (options_.split_column.empty() && !of_words.empty()) columns_.split = of_words.back();
    if (options_.split_column.empty() && of_words.empty() && !of_marks.empty()) take_marks(of_marks);
    for (const auto& all : {of_words, of_marks}) {
      for (const size_t column : all) barred_.insert(column);
    }
    if (columns_.split) take(*columns_.split);
  }

  void take_marks(const std::vector<size_t>& marks) {
    const size_t column = marks.front();
    require(marks.size() == 1 || options_.resumes ||
                (marks.size() == 2 && determines(column, marks.back()) && determines(marks.back(), column)),
            "{}: the split could be in {} or in {}; say which with --split-column, or write train, val or test in a "
            "column named split",
            table_.string(), name_of(column), name_of(marks.back()));
    columns_.marked_part = part_marked_by(column);
    columns_.split = column;
    // Where nearly all are "valid", it may be a verdict on the pictures.
    const int64_t marked = count_cells(column, [](const std::string& cell) { return truth_of(cell) == true; });
    require(!has_word(name_of(column), {"valid"}) || 3 * marked <= 2 * std::ssize(rows_) || !options_.classes.empty(),
            "{}: {} is true on {} of {} rows, which is much for a validation part. Pass --split-column {} if it is "
            "one, or --split-column none",
            table_.string(), name_of(column), marked, rows_.size(), shell_quoted(name_of(column)));
  }

  // Whether people could have meant it as the labels: it is mostly filled, and no free text.
  bool could_be_labels(size_t column) const {
    const int64_t rows =
        std::ranges::count_if(rows_, [&](const CsvRow* row) { return columns_.part_of(*row) == DataPart::kTraining; });
    const int64_t texts = count_cells(
        column, [](const std::string& cell) { return cell.find_first_not_of("0123456789+-.,e") != std::string::npos; });
    const bool is_free_text = 2 * texts > filled(column) && 2 * distinct(column) > std::max<int64_t>(filled(column), 8);
    return distinct(column) > 1 && 2 * filled(column) > rows && !is_free_text && !has_word(name_of(column), kNotes) &&
           !has_word(name_of(column), kPeople) && !(has_word(name_of(column), kSeries) && is_series(column));
  }

  // Such as study_id, and not such as class_id.
  bool is_series(size_t column) const {
    return !std::ranges::any_of(words_of(name_of(column)), names_labels) && distinct(column) > 2;
  }

  std::vector<size_t> find_labels(bool is_list) const {
    std::vector<size_t> all = those(left_, [&](size_t column) {
      return !barred_.contains(column) && (!names_row_numbers(name_of(column)) || is_flag(column)) &&
             !name_of(column).empty();
    });
    require(!all.empty(), "{}: it has files, but no column of labels", table_.string());
    const auto named_so = [&](const auto& holds) {
      return those(all, [&](size_t column) { return holds(lower_case(name_of(column))); });
    };
    for (std::vector<size_t> usual :
         {named_so([](const auto& name) { return name == "label" || name == "labels"; }), named_so(names_labels)}) {
      if (usual.size() == 1) return usual;
    }
    if (all.size() == 1 || (is_list && columns_.header.empty())) return {all.front()};
    if (std::vector<size_t> known = those(all, [&](size_t each) { return is_known_class(each); }); known.size() > 1)
      return known;

    std::vector<size_t> flags = those(all, [&](size_t column) { return is_flag(column); });
    std::vector<size_t> rivals = those(all, [&](size_t column) { return !is_flag(column) && could_be_labels(column); });
    const auto has_a_flag = [&](const CsvRow* row) {
      return columns_.part_of(*row) != DataPart::kTraining ||
             std::ranges::any_of(flags, [&](size_t column) { return truth_of((*row)[column]) == true; });
    };
    if (flags.size() > 1 && (rivals.empty() || std::ranges::all_of(rows_, has_a_flag))) return flags;
    if (flags.size() + rivals.size() > 0) {
      all = rivals;
      all.insert(all.end(), flags.begin(), flags.end());
    }
    // A class's number beside its name says the same.
    const auto is_twin = [&](size_t other) { return determines(all.front(), other) && determines(other, all.front()); };
    if (std::ranges::all_of(all, is_twin) && (all.size() == 1 || distinct(all.front()) < filled(all.front())))
      return {std::ranges::max(all, {}, [&](size_t column) { return cells_[column].rbegin()->first.size(); })};
    std::ranges::sort(all);
    CsvRow names;
    for (const size_t column : all) names.push_back(name_of(column));
    fail("{}: the labels could be in several columns: {}. Say which with --label-column", table_.string(),
         first_few(names));
  }

  // People come first, since all their studies and lesions must stay together too.
  void find_group() {
    const size_t label = columns_.labels.front();
    const int64_t classes = columns_.labels.size() == 1 ? distinct(label) : 2;
    const auto rank_of = [&](size_t column) {
      const std::string& name = name_of(column);
      if (distinct(column) < 2 || distinct(column) >= filled(column) || is_flag(column)) return 3;
      const bool is_nested = columns_.labels.size() == 1 && determines(column, label);
      if (is_nested && distinct(column) <= classes) return 3;
      // patient_id, and not patient_age.
      const std::vector<std::string> words = words_of(name);
      const bool is_identity =
          !words.empty() && (kPeople.contains(words.back()) || kSeries.contains(words.back()) ||
                             has_word(words.back(), {"no", "nr", "num", "number", "name", "code"}));
      if (is_identity && has_word(name, kPeople)) return 0;
      if (is_identity && has_word(name, kSeries) && distinct(column) > 3) return 1;
      return is_nested && distinct(column) >= 2 * classes && 4 * distinct(column) <= filled(column) &&
                     2 * filled(column) > std::ssize(rows_)
                 ? 2
                 : 3;
    };
    if (left_.empty()) return;
    const size_t best =
        std::ranges::min(left_, {}, [&](size_t column) { return std::pair(rank_of(column), distinct(column)); });
    if (rank_of(best) < 3) columns_.group = take(best);
  }

  TableColumns& columns_;
  const std::filesystem::path& table_;
  const DatasetOptions& options_;
  std::vector<const CsvRow*> rows_;
  std::vector<Spellings> cells_;  // of each column, without the empty ones
  std::vector<size_t> left_;      // that have no role yet
  std::set<size_t> barred_;       // that look like a split, and so hold no labels
};

}  // namespace

void assign_roles(TableColumns& columns, const std::vector<CsvRow>& rows, const std::filesystem::path& table,
                  const DatasetOptions& options, bool is_list) {
  Roles(columns, rows, table, options).assign(is_list);
}

}  // namespace mezzo
