#include "mezzo/framework/train/scores.h"

#include <algorithm>
#include <utility>

namespace mezzo {
namespace {

template <class Item>
std::vector<std::vector<Item>> of_each_rank(const Group& group, const std::vector<Item>& own) {
  std::vector<std::vector<Item>> all;
  for (const std::string& bytes :
       group.gather({reinterpret_cast<const char*>(own.data()), own.size() * sizeof(Item)})) {
    std::vector<Item>& theirs = all.emplace_back(bytes.size() / sizeof(Item));
    std::ranges::copy(bytes, reinterpret_cast<char*>(theirs.data()));
  }
  return all;
}

template <class Figure>
double mean_over_present(const std::vector<ClassScore>& classes, Figure figure) {
  double sum = 0;
  double count = 0;
  for (const ClassScore& each : classes) {
    sum += each.images > 0 ? std::invoke(figure, each) : 0;
    count += each.images > 0 ? 1 : 0;
  }
  return sum / count;
}

}  // namespace

void Scores::add_others(int64_t rows, double loss) {
  totals_.loss += loss * static_cast<double>(rows);
  totals_.images += rows;
}

void Scores::add_classes(std::span<const float> outputs, std::span<const float> labels, double loss) {
  if (labels.empty()) return;
  const size_t count = outputs.size() / labels.size();
  classes_.resize(std::max(classes_.size(), count));
  for (size_t i = 0; i < labels.size(); ++i) {
    const bool is_class = labels[i] >= 0 && labels[i] < static_cast<float>(count);
    if (labels[i] < 0 || (!is_class && count > 1 && std::isfinite(loss))) continue;  // ignored
    add_others(1, loss);
    ++totals_.ranked;
    if (!is_class) continue;
    const auto label = static_cast<size_t>(labels[i]);
    const std::span row = outputs.subspan(i * count, count);
    ++classes_[label].images;
    if (std::ranges::any_of(row, [](float score) { return std::isnan(score); })) continue;  // it is no guess at all
    int64_t ahead = 0;
    for (size_t other = 0; other < count; ++other)
      ahead += row[other] > row[label] || (row[other] == row[label] && other < label) ? 1 : 0;
    ++classes_[std::ranges::max_element(row) - row.begin()].guesses;
    classes_[label].right += ahead == 0 ? 1 : 0;
    totals_.in_top5 += ahead < 5 ? 1 : 0;
  }
}

void Scores::add_label_sets(std::span<const float> outputs, std::span<const float> targets, int64_t rows, double loss) {
  add_others(rows, loss);
  if (outputs.size() != targets.size()) return;
  classes_.resize(targets.size() / rows);
  rankings_.resize(classes_.size());
  for (size_t i = 0; i < targets.size(); ++i) {
    const float score = std::isnan(outputs[i]) ? -INFINITY : outputs[i];
    const bool is_member = targets[i] > 0.5F;
    Ranking& ranking = rankings_[i % classes_.size()];
    (is_member ? ranking.members : ranking.others).push_back(score);
    ClassScore& own = classes_[i % classes_.size()];
    own.images += is_member ? 1 : 0;
    own.guesses += score > 0 ? 1 : 0;
    own.right += score > 0 && is_member ? 1 : 0;
  }
}

// The mean, over a class's images, of the precision at each one's score. Equal scores count together.
double Scores::average_precision(const Ranking& own, const Group& group) {
  const auto sorted_over_ranks = [&](const std::deque<float>& scores) {
    std::vector<float> all;
    for (const std::vector<float>& theirs : of_each_rank(group, std::vector(scores.begin(), scores.end())))
      all.insert(all.end(), theirs.begin(), theirs.end());
    std::ranges::sort(all);
    return all;
  };
  const auto count_from = [](const std::vector<float>& scores, float least) {
    return static_cast<double>(scores.end() - std::ranges::lower_bound(scores, least));
  };
  const std::vector<float> members = sorted_over_ranks(own.members);
  const std::vector<float> others = sorted_over_ranks(own.others);
  double sum = 0;
  for (const float score : members)
    sum += count_from(members, score) / (count_from(members, score) + count_from(others, score));
  return 100 * sum / static_cast<double>(members.size());
}

Evaluation Scores::total(const Group& group) const {
  Totals all = totals_;
  all.widened_batches = widened_batches;
  for (const std::vector<Totals>& theirs : of_each_rank(group, std::vector{std::exchange(all, {})})) {
    const auto& [loss, images, ranked, in_top5, widened] = theirs.front();
    all = {all.loss + loss, all.images + images, all.ranked + ranked, all.in_top5 + in_top5,
           all.widened_batches + widened};
  }
  Evaluation result{NAN, all.loss / static_cast<double>(all.images), all.images, std::nullopt, all.widened_batches};
  std::vector<ClassScore>& classes = result.classes;
  int64_t right = 0;
  for (const std::vector<ClassScore>& theirs : of_each_rank(group, classes_)) {
    classes.resize(std::max(classes.size(), theirs.size()));
    for (size_t i = 0; i < theirs.size(); ++i) {
      classes[i] = {classes[i].images + theirs[i].images, classes[i].guesses + theirs[i].guesses,
                    classes[i].right + theirs[i].right};
      right += theirs[i].right;
    }
  }
  result.balanced_accuracy = mean_over_present(classes, &ClassScore::recall);
  if (all.ranked == all.images) {
    result.top1 = 100 * static_cast<double>(right) / static_cast<double>(all.images);
    if (classes.size() > 5) result.top5 = 100 * static_cast<double>(all.in_top5) / static_cast<double>(all.images);
  }

  // A rank may have had no batch.
  const bool has_rankings = group.smallest(rankings_.empty() ? 1 : 0) == 0;
  for (size_t index = 0; has_rankings && index < classes.size(); ++index) {
    if (classes[index].images > 0)
      classes[index].average_precision = average_precision(rankings_.empty() ? Ranking() : rankings_[index], group);
  }
  result.mean_ap = mean_over_present(classes, &ClassScore::average_precision);
  return result;
}

}  // namespace mezzo
