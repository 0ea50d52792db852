#pragma once

#include "mezzo/framework/data/csv.h"
#include "mezzo/framework/data/table_files.h"

namespace mezzo {

// What each column of a label table holds.
struct TableColumns {
  size_t first_row = 0;  // of the data
  CsvRow names;          // numbers, for a table with no header
  size_t file = 0;
  std::filesystem::path base;  // that the files are relative to
  std::optional<size_t> split;
  // One column of labels, or several with 0 or 1 for each class.
  std::vector<size_t> labels;
};

// The rows are of one length. Throws InvalidInput where the table can be read in two ways.
TableColumns columns_of(const std::vector<CsvRow>& rows, const std::filesystem::path& table, TableFiles& files,
                        bool is_list);

// Of a cell that says 1 or 0, as programs and spreadsheets write them.
std::optional<bool> truth_of(const std::string& cell);

enum class TablePart : uint8_t { kTraining, kValidation, kTest };
std::optional<TablePart> part_named(const std::string& cell);

bool is_blank(const CsvRow& row);

}  // namespace mezzo
