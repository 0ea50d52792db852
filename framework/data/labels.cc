#include "mezzo/framework/data/labels.h"

#include <utf8proc.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <ranges>

#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

// "1" for 1.0, 1,00 and +1. Other texts stay: 1.10 and 01 may be codes, and 1,000 a thousand.
std::string as_whole_number(const std::string& label) {
  const size_t first = label.starts_with('+') || label.starts_with('-') ? 1 : 0;
  const size_t end = std::min(label.find_first_not_of("0123456789", first), label.size());
  const std::string_view fraction = std::string_view(label).substr(end);
  const bool is_whole = fraction.empty() || fraction == ",0" || fraction == ",00" ||
                        (fraction.starts_with(".0") && fraction.find_first_not_of('0', 1) == std::string::npos);
  return end > first && is_whole ? label.substr(0, end).substr(label.starts_with('+') ? 1 : 0) : label;
}

bool is_one_character(const std::string& text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; }) == 1;
}

// A set of letters has A beside a.
std::string key_of(const std::string& spelling, bool folds_case) {
  std::string label = as_whole_number(tidied(spelling));
  if (!folds_case || is_one_character(label)) return label;
  uint8_t* folded = nullptr;
  utf8proc_map(reinterpret_cast<const uint8_t*>(label.data()), std::ssize(label), &folded,
               static_cast<utf8proc_option_t>(UTF8PROC_CASEFOLD | UTF8PROC_COMPOSE));
  const std::unique_ptr<uint8_t, void (*)(void*)> release(folded, std::free);
  return folded != nullptr ? reinterpret_cast<const char*>(folded) : label;
}

}  // namespace

std::optional<double> number_in(const std::string& cell) {
  const std::string text = replaced(cell, ",", ".");
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(value) : std::nullopt;
}

bool marks_missing(const std::string& cell) {
  static const Vocabulary kMarks = {"NA",       "N/A",    "n/a",     "N/a",     "<NA>",    "NaN",    "nan",   "NAN",
                                    "-nan",     "-NaN",   "NaT",     "null",    "NULL",    "Null",   "\\N",   "#N/A",
                                    "#NA",      "#NV",    "#NULL!",  "#VALUE!", "#REF!",   "#NAME?", "#NUM!", "#DIV/0!",
                                    "#N/A N/A", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"};
  return kMarks.contains(cell);
}

std::set<std::string> missing_labels(const Spellings& spellings, const DatasetOptions& options) {
  std::set<std::string> labels;
  for (const std::string& spelling : std::views::keys(spellings)) labels.insert(key_of(spelling, false));
  std::erase_if(labels, marks_missing);
  const auto others = [&](std::initializer_list<std::string_view> own, const auto& holds) {
    return std::ranges::count_if(labels,
                                 [&](const auto& each) { return std::ranges::count(own, each) == 0 && holds(each); });
  };
  const auto is_code = [](const std::string& each) {
    return each.size() == 2 && std::ranges::all_of(each, [](unsigned char c) { return std::isupper(c) != 0; });
  };
  const auto is_sign = [](const std::string& each) {
    return each.size() == 1 && std::ispunct(static_cast<unsigned char>(each[0])) != 0;
  };
  const auto is_negative = [](const std::string& each) { return number_in(each).value_or(0) < 0; };
  const auto is_above_one = [](const std::string& each) { return number_in(each).value_or(2) > 1; };
  const auto is_missing = [&](const std::string& label) {
    // North America among EU, AS and SA; a sign among signs; the first of -1, 0 and 1.
    if (label == "NA") return others({}, is_code) < std::max<int64_t>(std::ssize(labels), 3);
    if (label == "?" || label == "-") return others({"?", "-"}, is_sign) == 0 && labels.size() > 2;
    if (label == "-1") return others({"-1"}, is_negative) == 0 && others({}, is_above_one) > 0 && labels.size() > 2;
    return label.empty() || marks_missing(label);
  };
  std::set<std::string> missing;
  for (const std::string& spelling : std::views::keys(spellings)) {
    if (is_missing(key_of(spelling, false)) && std::ranges::count(options.classes, spelling) == 0)
      missing.insert(spelling);
  }
  return missing;
}

std::string key_of_label(const std::string& spelling) { return key_of(spelling, true); }

std::map<std::string, std::string> classes_of_spellings(const Spellings& spellings, bool are_cells,
                                                        const DatasetOptions& options) {
  // Where case is all that tells the labels apart, as in AA, Aa and aa, it counts.
  std::set<std::string> keys;
  for (const std::string& spelling : std::views::keys(spellings)) keys.insert(key_of(spelling, true));
  const bool folds_case = keys.size() > 1 || !options.classes.empty();

  const std::set<std::string_view> known(options.classes.begin(), options.classes.end());
  std::map<std::string, std::pair<int64_t, std::string>> chosen;
  for (const std::string& name : options.classes) chosen.try_emplace(key_of(name, folds_case), INT64_MAX, name);
  for (const auto& [spelling, count] : spellings) {
    auto& [most, name] = chosen[key_of(spelling, folds_case)];
    if (count <= most) continue;
    most = count;
    name = are_cells ? key_of(spelling, false) : spelling;
  }
  std::map<std::string, std::string> classes;
  std::vector<std::string> merged;
  for (const std::string& spelling : std::views::keys(spellings)) {
    const std::string& name = classes[spelling] =
        known.contains(spelling) ? spelling : chosen[key_of(spelling, folds_case)].second;
    if (key_of(name, false) != key_of(spelling, false)) merged.push_back(fmt::format("'{}' for '{}'", spelling, name));
  }
  if (!merged.empty()) options.notice("Taking " + first_few(merged));
  return classes;
}

std::string why_no_classes(const Spellings& spellings, bool allows_fractions) {
  constexpr int64_t kMaxSteps = 20;  // of a rating such as 3.5
  const auto is_fraction = [](const std::string& cell) {
    const double number = number_in(cell).value_or(0);
    return std::isfinite(number) && number != std::floor(number);
  };
  int64_t images = 0;
  for (const int64_t count : std::views::values(spellings)) images += count;
  const auto labels = std::views::keys(spellings);
  const auto fraction = std::ranges::find_if(labels, is_fraction);
  if (!allows_fractions && 2 * std::ranges::count_if(labels, is_fraction) > std::ssize(labels) &&
      std::ssize(labels) > std::min(kMaxSteps, images / 2))
    return fmt::format("measurements, such as {}, with {} values on {} images", *fraction, labels.size(), images);
  const int64_t alone = std::ranges::count(std::views::values(spellings), 1);
  if (images < 12 || 2 * alone <= images) return "";
  return fmt::format("measurements or names, such as {}, since {} of the {} images share theirs with no other",
                     labels.front(), alone, images);
}

}  // namespace mezzo
