#pragma once

#include "mezzo/framework/data/csv.h"
#include "mezzo/framework/data/dataset.h"
#include "mezzo/framework/data/table_files.h"

namespace mezzo {

// What each column of a label table holds.
struct TableColumns {
  bool is_data(const CsvRow& row) const;
  // Nothing for a cell that names no part.
  std::optional<DataPart> part_of(const CsvRow& row) const;
  // For a notice: which column serves for what, and which are not used.
  std::string description() const;

  size_t first_row = 0;  // of the data
  CsvRow header;         // empty if there is none
  CsvRow names;          // "column 1" and so on, where there is no header
  size_t file = 0;
  std::filesystem::path base;  // that the files are relative to
  std::optional<size_t> split;
  std::optional<DataPart> marked_part;  // where the split is a column of true and false
  // One column of labels, or several with 0 or 1 for each class.
  std::vector<size_t> labels;
  std::optional<size_t> group;
  std::vector<size_t> unused;
};

// The rows are of one length. Both throw InvalidInput where the table can be read in two ways.
TableColumns find_header_and_files(const std::vector<CsvRow>& rows, const std::filesystem::path& table,
                                   TableFiles& files, const DatasetOptions& options);
// The split, the labels and the subjects.
void assign_roles(TableColumns& columns, const std::vector<CsvRow>& rows, const std::filesystem::path& table,
                  const DatasetOptions& options, bool is_list);

// The column of that name, in any case. Throws InvalidInput, with the flag that gave it, if there is none.
size_t column_named(const std::string& name, const TableColumns& columns, const std::filesystem::path& table,
                    std::string_view flag);
bool names_labels(const std::string& name);
// As pandas, R and people number rows.
bool names_row_numbers(const std::string& name);

// Of a cell that says 1 or 0, as programs and spreadsheets write them.
std::optional<bool> truth_of(const std::string& cell);
std::optional<DataPart> part_named(const std::string& word);

}  // namespace mezzo
