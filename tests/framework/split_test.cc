#include "mezzo/framework/data/mirroring.h"
#include "mezzo/tests/framework/layouts.h"
#include "mezzo/tests/support/pictures.h"

namespace mezzo {
namespace {

using testing::HasSubstr;

using Splitting = Layouts;

// Twelve subjects of five shots. A shot's blue tells its subject.
std::set<int> subjects_among(const std::set<int>& blues) {
  std::set<int> subjects;
  for (const int blue : blues) subjects.insert((blue - 1) / 5);
  return subjects;
}

TEST_F(Splitting, HoldsOutWholeSubjects) {
  const auto path_of = [](int i) {
    return "set/" + std::to_string(i / 5 % 2) + "/s" + std::to_string(i / 5) + "/" + std::to_string(i % 5) + ".png";
  };
  for (int i = 0; i < 60; ++i) pictures({path_of(i)});
  for (const std::string column : {"", "patient_id", "Subject", "cow_id", "tank"}) {
    for (options.seed = 0; options.seed < 4; ++options.seed) {
      const auto row = [&](int i) {
        return path_of(i) + "," + std::to_string(i / 5) + "," + std::to_string(i / 5 % 2);
      };
      const Dataset data = column.empty() ? load("set") : load_table(table_of(",file," + column + ",label", 60, row));
      EXPECT_EQ(data.validation.size(), 10) << column;
      EXPECT_EQ(subjects_among(blues_of(data.validation)).size(), 2) << column;
      EXPECT_EQ(subjects_among(blues_of(data.train)).size(), 10) << column;
      EXPECT_THAT(notices, HasSubstr("Holding out 2 of 12 subjects"));
    }
  }
  options.group_column = kNoColumn;
  EXPECT_EQ(subjects_among(blues_of(load("set").train)).size(), 12);
}

TEST_F(Splitting, ASubjectOfSeveralClassesStaysWhole) {
  numbered_pictures(60);
  const Dataset data = load_table(table_of("id,patient_age,patient_id,label", 60, [](int i) {
    return std::to_string(i % 7) + "," + std::to_string(i / 5) + "," + std::to_string(i % 3);
  }));
  EXPECT_EQ(subjects_among(blues_of(data.validation)).size() * 5, data.validation.size());
  EXPECT_THAT(notices, HasSubstr("subjects from patient_id. Not used: patient_age"));
}

TEST_F(Splitting, CopiesStayOnOneSide) {
  for (uint32_t i = 0; i < 80; ++i)
    folder.write_image(std::to_string(i % 2) + "/" + std::to_string(i) + ".png", 2, 2, i % 40);
  const Dataset data = load();
  EXPECT_EQ(data.validation.size(), 8);
  EXPECT_EQ(blues_of(data.validation).size() + blues_of(data.train).size(), 40);
}

TEST_F(Splitting, ALaterStageHoldsOutNothingThatWasTrainedOn) {
  const auto add = [&](const std::string& set, int first, int end) {
    for (int i = first; i < end; ++i)
      folder.write_image(set + std::to_string(i % 2) + "/" + std::to_string(i) + ".png", 2, 2, i);
  };
  add("first/", 0, 40);
  const Dataset first = load("first");
  options = {.seed = 1, .record = std::make_shared<DataRecord>(first, nullptr)};
  EXPECT_EQ(load("first").validation.fingerprints, first.validation.fingerprints);

  // The record reaches past a stage on other images.
  add("other/", 100, 120);
  options.record = std::make_shared<DataRecord>(load("other"), options.record.get());
  add("first/", 40, 80);
  add("own/train/", 80, 90);
  add("own/val/", 30, 50);
  for (const char* set : {"first", "own"}) {
    const std::set<int> held_out = blues_of(load(set).validation);
    EXPECT_GE(held_out.size(), 8);
    for (const int blue : blues_of(first.train)) EXPECT_FALSE(held_out.contains(blue)) << set << blue;
  }
}

ImageSet arrows(int64_t count, int64_t side, const std::function<std::pair<int32_t, bool>(int64_t)>& label_and_way) {
  ImageSet images{side, side, 3};
  for (int64_t i = 0; i < count; ++i) {
    const auto [label, points_right] = label_and_way(i);
    std::ranges::copy(arrow_picture(side, side, points_right, i).pixels, std::back_inserter(images.pixels));
    images.labels.push_back(label);
  }
  return images;
}

TEST(MirroringByData, IsOffWhereClassesFaceOppositeWays) {
  using Pair = std::pair<int32_t, int32_t>;
  EXPECT_EQ(classes_told_by_facing(arrows(20, 16, [](int64_t i) { return std::pair(i % 2, i % 2 == 0); })), Pair(0, 1));
  // Two classes among five, whose others point either way.
  const auto among_others = [](int64_t i) { return std::pair(i % 5, i % 5 == 1 || (i % 5 != 3 && i % 2 == 0)); };
  EXPECT_EQ(classes_told_by_facing(arrows(100, 24, among_others)), Pair(1, 3));
  EXPECT_FALSE(classes_told_by_facing(arrows(80, 16, [](int64_t i) { return std::pair(i % 2, i % 4 < 2); })));
  EXPECT_FALSE(classes_told_by_facing(arrows(80, 16, [](int64_t i) { return std::pair(i % 2, true); })));
}

TEST(MirroringByData, DecidesForALoader) {
  const ImageSet images = arrows(20, 16, [](int64_t i) { return std::pair(i % 2, i % 2 == 0); });
  const auto batch_with = [&](bool augment, Mirroring mirroring) {
    return Loader(images, Device::cpu(),
                  {.batch_size = 20, .augment = augment, .augmentation = {.max_shift = 0, .mirroring = mirroring}})
        .next()
        .images.values();
  };
  EXPECT_EQ(batch_with(true, Mirroring::kAuto), batch_with(false, Mirroring::kOn));
  EXPECT_NE(batch_with(true, Mirroring::kOn), batch_with(false, Mirroring::kOn));
}

}  // namespace
}  // namespace mezzo
