#pragma once

#include <map>
#include <set>

#include "mezzo/framework/data/dataset.h"

namespace mezzo {

// What labels mean, as people and programs write them.

// How many images carry each spelling.
using Spellings = std::map<std::string, int64_t>;

// What pandas, R, SQL and spreadsheets write for no value. "None" is not, as it is often a class.
bool marks_missing(const std::string& cell);
// Those that stand for no label, going by the others too.
std::set<std::string> missing_labels(const Spellings& spellings, const DatasetOptions& options);

// The same for all spellings of one label.
std::string key_of_label(const std::string& spelling);
// Each spelling's class. Spellings that differ in case, in spaces or as 1 and 1.0 do are one, under the commonest. In a
// table's cells, whole numbers lose their fraction even where they have but one spelling.
std::map<std::string, std::string> classes_of_spellings(const Spellings& spellings, bool are_cells,
                                                        const DatasetOptions& options);

// Such as 12.37, 12,37 or 1e-3.
std::optional<double> number_in(const std::string& cell);
// Why those are measurements or names, and no classes; empty if they are classes.
std::string why_no_classes(const Spellings& spellings, bool allows_fractions);

}  // namespace mezzo
