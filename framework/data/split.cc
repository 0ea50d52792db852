#include "mezzo/framework/data/split.h"

#include <zlib.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "mezzo/framework/data/data_record.h"
#include "mezzo/framework/data/names.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

enum class Side : uint8_t { kOpen, kTraining, kValidation };
using Sides = std::vector<Side>;
using Members = std::vector<int64_t>;

// Images with several labels count as one class.
int32_t stratum_of(const ImageSet& images, int64_t image) { return images.is_multi_label() ? 0 : images.labels[image]; }

// A file draws its lot by its name, so that adding or removing one does not reshuffle the split.
Members in_order_of_lots(const ImageSet& images, uint64_t seed) {
  std::vector<uint64_t> lots(images.size());
  for (int64_t i = 0; i < images.size(); ++i) {
    const std::string_view path = images.streams() ? images.files[i] : std::string_view();
    const std::string_view name = path.substr(path.rfind('/') + 1);
    lots[i] =
        random_bits(seed, images.streams() ? crc32_z(0, reinterpret_cast<const Bytef*>(name.data()), name.size()) : i);
  }
  Members order(images.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int64_t image) { return lots[image]; });
  return order;
}

// Of copies that the record has on both sides, the first in `order` are held out, as they were then.
Sides recorded_sides(const ImageSet& images, const DataRecord& record, const Members& order) {
  Sides sides(images.size());
  DataRecord::Images unclaimed = record.held_out;
  for (const int64_t i : order) {
    const uint64_t fingerprint = images.fingerprints[i];
    const auto [first, end] = unclaimed.equal_range(fingerprint);
    const auto same = std::find_if(first, end, [&](const auto& entry) {
      return !record.knows_labels || entry.second == DataRecord::digest_of_labels(images, i);
    });
    if (same != end) {
      unclaimed.erase(same);
      sides[i] = Side::kValidation;
    } else if (record.was_trained_on(fingerprint) || record.was_held_out(fingerprint)) {
      sides[i] = record.was_trained_on(fingerprint) ? Side::kTraining : Side::kValidation;
    }
  }
  return sides;
}

// Images that must stay on one side, in the order of their first lots.
std::vector<Members> groups_of(const Listing& listing, const Members& order, bool by_subject, bool by_content) {
  const ImageSet& images = listing.images;
  Members parent(images.size());
  std::iota(parent.begin(), parent.end(), 0);
  const auto root_of = [&](int64_t image) {
    while (parent[image] != image) image = parent[image] = parent[parent[image]];
    return image;
  };
  // A class of nothing but copies of one picture could not be validated at all.
  std::map<int32_t, uint64_t> first_content;
  std::set<int32_t> varied;
  for (int64_t i = 0; i < images.size(); ++i) {
    const int32_t stratum = stratum_of(images, i);
    if (first_content.try_emplace(stratum, images.fingerprints[i]).first->second != images.fingerprints[i])
      varied.insert(stratum);
  }
  std::unordered_map<std::string_view, int64_t> subjects;
  std::unordered_map<uint64_t, int64_t> contents;
  for (int64_t i = 0; i < images.size(); ++i) {
    const auto join = [&](auto& known, const auto& key) {
      const int64_t other = root_of(known.try_emplace(key, i).first->second);
      parent[root_of(i)] = other;
    };
    if (by_subject && !listing.entries[i].subject.empty()) join(subjects, listing.entries[i].subject);
    if (by_content && varied.contains(stratum_of(images, i))) join(contents, images.fingerprints[i]);
  }
  std::vector<Members> groups;
  Members place(images.size(), -1);
  for (const int64_t image : order) {
    int64_t& own = place[root_of(image)];
    if (own < 0) {
      own = std::ssize(groups);
      groups.emplace_back();
    }
    groups[own].push_back(image);
  }
  return groups;
}

// Settles the open images. Groups are held out in their order, until each class has a tenth, rounded up.
Sides hold_out(const ImageSet& images, const std::vector<Members>& groups, Sides sides) {
  std::map<int32_t, int64_t> all;
  std::map<int32_t, int64_t> held;
  for (const Members& group : groups) {
    const auto has = [&](Side side) { return std::ranges::any_of(group, [&](int64_t i) { return sides[i] == side; }); };
    const Side settled = has(Side::kTraining) ? Side::kTraining : has(Side::kValidation) ? Side::kValidation : Side();
    for (const int64_t image : group) {
      if (sides[image] == Side::kOpen) sides[image] = settled;
      ++all[stratum_of(images, image)];
      held[stratum_of(images, image)] += sides[image] == Side::kValidation ? 1 : 0;
    }
  }
  // A large group is taken only for a class that would have none, and no class loses more than half.
  for (const bool is_last_resort : {false, true}) {
    for (const Members& group : groups) {
      if (sides[group.front()] != Side::kOpen) continue;
      std::map<int32_t, int64_t> own;
      for (const int64_t image : group) ++own[stratum_of(images, image)];
      bool is_wanted = false;
      bool fits = true;
      for (const auto& [stratum, count] : own) {
        is_wanted = is_wanted || held[stratum] < (is_last_resort ? 1 : ceil_div(all[stratum], 10));
        fits = fits && held[stratum] + count <= all[stratum] / (is_last_resort ? 2 : 4);
      }
      if (!is_wanted || !fits) continue;
      for (const int64_t image : group) sides[image] = Side::kValidation;
      for (const auto& [stratum, count] : own) held[stratum] += count;
    }
  }
  std::ranges::replace(sides, Side::kOpen, Side::kTraining);
  return sides;
}

int64_t count_held_out(const Sides& sides) { return std::ranges::count(sides, Side::kValidation); }

void report_subjects(const Listing& listing, const Sides& sides, const DatasetOptions& options) {
  std::map<std::string_view, std::set<Side>> subjects;
  std::vector<std::set<Side>> classes(listing.classes.size());
  for (int64_t i = 0; i < listing.images.size(); ++i) {
    if (!listing.entries[i].subject.empty()) subjects[listing.entries[i].subject].insert(sides[i]);
    for (const int32_t label : listing.images.classes_of(i)) classes[label].insert(sides[i]);
  }
  const auto count_with = [&](const std::set<Side>& these) {
    return std::ranges::count_if(subjects, [&](const auto& subject) { return subject.second == these; });
  };
  if (const int64_t shared = count_with({Side::kTraining, Side::kValidation}); shared > 0) {
    return options.notice(
        fmt::format("Warning: going by {}, {} of the {} subjects are in training and in validation, which may flatter "
                    "the accuracy",
                    listing.source_of_subjects, shared, subjects.size()));
  }
  if (subjects.empty()) return;
  std::vector<std::string> unvalidated;
  for (size_t label = 0; label < classes.size(); ++label) {
    if (classes[label] == std::set{Side::kTraining}) unvalidated.push_back(listing.classes[label]);
  }
  options.notice(fmt::format("Holding out {} of {} subjects whole, going by {}{}", count_with({Side::kValidation}),
                             subjects.size(), listing.source_of_subjects,
                             unvalidated.empty() ? "" : ". None of them is of " + first_few(unvalidated)));
}

void report_overlap_with_record(int64_t seen, bool are_moved, const DatasetOptions& options) {
  if (seen == 0) return;
  options.notice(are_moved ? fmt::format("The weights were trained on {} of the validation images, so those go to "
                                         "training",
                                         seen)
                           : "Warning: the weights were trained on all the images that could be held out, which "
                             "flatters the accuracy");
}

Sides own_sides(const Listing& listing, Members order, const DatasetOptions& options) {
  Sides sides;
  for (const Listing::Entry& entry : listing.entries)
    sides.push_back(entry.is_held_out ? Side::kValidation : Side::kTraining);
  if (!options.record) return sides;
  std::ranges::stable_partition(order, [&](int64_t image) { return listing.entries[image].is_held_out; });
  const Sides recorded = recorded_sides(listing.images, *options.record, order);
  Sides kept = sides;
  int64_t seen = 0;
  for (size_t i = 0; i < sides.size(); ++i) {
    seen += sides[i] == Side::kValidation && recorded[i] == Side::kTraining ? 1 : 0;
    if (recorded[i] == Side::kTraining || (options.resumes && recorded[i] == Side::kValidation)) kept[i] = recorded[i];
  }
  report_overlap_with_record(seen, count_held_out(kept) > 0, options);
  return count_held_out(kept) > 0 ? kept : sides;
}

Sides drawn_sides(const Listing& listing, const Members& order, const DatasetOptions& options) {
  const ImageSet& images = listing.images;
  const bool groups = options.group_column != kNoColumn;
  const auto draw = [&](const Sides& known) {
    Sides sides;
    for (const auto& [by_subject, by_content] : {std::pair{groups, groups}, {false, groups}, {false, false}}) {
      if (count_held_out(sides) == 0)
        sides = hold_out(images, groups_of(listing, order, by_subject, by_content), known);
    }
    return sides;
  };
  if (options.record) {
    const Sides recorded = recorded_sides(images, *options.record, order);
    Sides sides = draw(recorded);
    const int64_t known = images.size() - std::ranges::count(recorded, Side::kOpen);
    if (count_held_out(sides) == 0) report_overlap_with_record(known, false, options);
    if (count_held_out(sides) > 0 && known > 0 && !options.resumes)
      options.notice(
          fmt::format("The weights have met {} of these images, which keep their place in the split", known));
    if (count_held_out(sides) > 0) return sides;
  }
  return draw(Sides(images.size()));
}

}  // namespace

Dataset split(Listing listing, const DatasetOptions& options) {
  const ImageSet& images = listing.images;
  const Members order = in_order_of_lots(images, options.seed);
  const bool has_own_split = std::ranges::any_of(listing.entries, &Listing::Entry::is_held_out);
  const Sides sides = has_own_split ? own_sides(listing, order, options) : drawn_sides(listing, order, options);
  if (options.group_column != kNoColumn) report_subjects(listing, sides, options);
  return {subset(images, [&](int64_t image) { return sides[image] == Side::kTraining; }),
          subset(images, [&](int64_t image) { return sides[image] == Side::kValidation; }), std::move(listing.classes),
          std::move(listing.skipped),
          !has_own_split && sides != hold_out(images, groups_of(listing, order, false, false), Sides(images.size()))};
}

}  // namespace mezzo
