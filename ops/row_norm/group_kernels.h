// Group norm's work on its small tables, which have a number for each sample and channel.

#pragma once

#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/runtime/portable.h"

namespace mezzo {

// One group's part of the sums [samples, parts, terms, channels]. A team of threads shares its items.
struct GroupSums {
  MEZZO_PORTABLE int64_t first_cell(int64_t group) const { return group * run; }

  // Of term(cell, sums) over the group's channels and parts. `sums` has a step of `channels` from term to term.
  template <class Team, class Term>
  MEZZO_PORTABLE double total(Team team, int64_t group, Term term) const {
    const int64_t sample = first_cell(group) / channels;
    const float* start = values + sample * (parts * terms - 1) * channels;
    double own = 0;
    for (int64_t item = team.rank; item < parts * run; item += team.size) {
      const int64_t cell = first_cell(group) + item % run;
      own += term(cell, start + item / run * terms * channels + cell);
    }
    return team.sum(own) / static_cast<double>(run * pixels);
  }

  const float* values;
  int64_t groups;  // of all samples
  int64_t parts;
  int64_t terms;
  int64_t channels;
  int64_t run;  // of channels in a group
  int64_t pixels;
};

// The sums are of d = x - origin and of its square. Unless x is FP16, those of kShrink * d follow, for squares that
// overflow.
struct GroupMoments {
  static constexpr float kShrink = 0x1p-80F;

  template <class Team>
  MEZZO_PORTABLE void operator()(Team team, int64_t group) const {
    const double first = origins[sums.first_cell(group)];
    const double pixels_in_part = static_cast<double>(sums.pixels) / static_cast<double>(sums.parts);
    const auto moment = [&](const float* of_part, int power) {
      const int64_t plain = (power - 1) * sums.channels;
      if (sums.terms == 2 || is_finite(of_part[sums.channels])) return double{of_part[plain]};
      return double{of_part[plain + 2 * sums.channels]} / kShrink / (power == 2 ? double{kShrink} : 1);
    };
    const double mean = first + sums.total(team, group, [&](int64_t cell, const float* of_part) {
      return (origins[cell] - first) * pixels_in_part + moment(of_part, 1);
    });
    const double variance = sums.total(team, group, [&](int64_t cell, const float* of_part) {
      const double offset = origins[cell] - mean;
      return moment(of_part, 2) + offset * (2 * moment(of_part, 1) + offset * pixels_in_part);
    });
    for (int64_t cell = sums.first_cell(group) + team.rank; cell < sums.first_cell(group + 1); cell += team.size) {
      means[cell] = static_cast<float>(mean);
      inverse_deviations[cell] = static_cast<float>(1 / sqrt((variance < 0 ? 0 : variance) + epsilon));
    }
  }

  GroupSums sums;
  const float* origins;
  float epsilon;
  float* means;
  float* inverse_deviations;
};

// The sums are of dy and of dy times the normalised value. It finds each group's mean of them, times the weight.
struct GroupGradientMeans {
  template <class Team>
  MEZZO_PORTABLE void operator()(Team team, int64_t group) const {
    for (int term = 0; term < 2; ++term) {
      const double mean = sums.total(team, group, [&](int64_t cell, const float* of_part) {
        return double{of_part[term * sums.channels]} * (weight != nullptr ? weight[cell % sums.channels] : 1);
      });
      for (int64_t cell = sums.first_cell(group) + team.rank; cell < sums.first_cell(group + 1); cell += team.size)
        means[term][cell] = static_cast<float>(mean);
    }
  }

  GroupSums sums;
  const float* weight;
  float* means[2];
};

void for_each_group(Cpu, const GroupMoments& work);
void for_each_group(Cuda, const GroupMoments& work);
void for_each_group(Cpu, const GroupGradientMeans& work);
void for_each_group(Cuda, const GroupGradientMeans& work);

}  // namespace mezzo
