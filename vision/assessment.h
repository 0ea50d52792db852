#pragma once

#include "mezzo/framework/train/evaluate.h"

namespace mezzo {

// What a model made of one image.
struct Verdict {
  std::vector<int32_t> guesses;  // one class, unless an image may have several
  bool is_right = false;
  // The class that was guessed or, where there may be several, that it is furthest off on; and its probability.
  int32_t telling = 0;
  float probability = 0;
};

struct Assessment {
  // Its file, or else its number.
  std::string name_of(int64_t image) const;
  // Images by their true class, and then by the guess. Empty where an image may have several, and over 5,000 classes.
  std::vector<std::vector<int64_t>> confusion() const;
  // A row for each image.
  std::string csv() const;

  Evaluation evaluation;
  std::string data;                  // its name
  std::vector<std::string> skipped;  // as in a Dataset
  std::optional<Blame> blame;        // for a loss that is not finite
  std::vector<std::string> classes;  // the model's
  ImageSet images;                   // labelled with those
  std::vector<Verdict> verdicts;
};

}  // namespace mezzo
