#pragma once

#include <gmock/gmock.h>

#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {

class Layouts : public testing::Test {
 protected:
  // No two are alike.
  void pictures(const std::vector<std::string>& names) {
    for (const std::string& name : names) folder.write_image(name, 2, 2, ++colour);
  }
  // 0.png and on, each with its number plus 1 as its blue.
  void numbered_pictures(int count) {
    for (int i = 0; i < count; ++i) pictures({std::to_string(i) + ".png"});
  }
  static std::string table_of(const std::string& header, int count,
                              const std::function<std::string(int)>& rest_of_row) {
    std::string table = header + "\n";
    for (int i = 0; i < count; ++i) table += std::to_string(i) + "," + rest_of_row(i) + "\n";
    return table;
  }
  static std::set<int> blues_of(const ImageSet& images) {
    std::set<int> blues;
    for (int64_t i = 0; i < images.size(); ++i) blues.insert(images.pixels[i * 12 + 2]);
    return blues;
  }

  Dataset load(const std::string& name = "", bool multi_label = false) {
    notices.clear();
    options.on_notice = [this](const std::string& text) { notices += text; };
    options.multi_label = multi_label;
    return load_dataset(folder.path(name), options);
  }
  Dataset load_table(const std::string& table, bool multi_label = false) {
    return load(folder.write("labels.csv", table), multi_label);
  }
  // Each image's blue and its classes, as in "1:a 2:a+b".
  std::string labels_by(const std::string& table, bool multi_label = false) {
    const Dataset data = load_table(table, multi_label);
    std::map<int, std::string> all;
    for (const ImageSet* images : {&data.train, &data.validation}) {
      for (int64_t i = 0; i < images->size(); ++i) {
        std::string& names = all[images->pixels[i * 12 + 2]];
        for (const int32_t label : images->classes_of(i)) names += (names.empty() ? "" : "+") + data.classes[label];
      }
    }
    std::string text;
    for (const auto& [blue, names] : all) text += (text.empty() ? "" : " ") + std::to_string(blue) + ":" + names;
    return text;
  }

  ScratchFolder folder;
  DatasetOptions options;
  uint32_t colour = 0;
  std::string notices;
};

}  // namespace mezzo
