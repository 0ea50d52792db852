#pragma once

#include <map>
#include <variant>
#include "mezzo/framework/train/trainer.h"

namespace mezzo {

// One line of JSON Lines.
struct RecordField;
using Record = std::vector<RecordField>;
using RecordValue = std::variant<int64_t, double, bool, std::string, std::vector<std::string>, std::vector<int64_t>,
                                 std::vector<std::vector<int64_t>>, std::map<std::string, double>,
                                 std::vector<Promotion>, std::vector<Record>>;
struct RecordField {
  std::string_view key;
  RecordValue value;
};

std::string json_line(const Record& record);

// The keys of an "epoch" or "end" line, and of a "promotion" line.
Record record_of(const std::string& event, const Progress& progress);
Record record_of(const Healing& healing);

// Of the process.
double seconds_since_start();

}  // namespace mezzo
