#include "mezzo/tests/framework/layouts.h"

namespace mezzo {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

TEST_F(Layouts, SplitsMayHaveLongerNamesAndBeWrappedInThem) {
  pictures({"seg_train/seg_train/sea/1.png", "seg_train/seg_train/hill/2.png", "seg_test/seg_test/sea/3.png",
            "seg_pred/seg_pred/4.png"});
  const Dataset data = load();
  EXPECT_THAT(data.classes, ElementsAre("hill", "sea"));
  EXPECT_THAT(data.validation.labels, ElementsAre(1));
  EXPECT_THAT(load_validation(folder.path("seg_test")).classes, ElementsAre("sea"));
}

TEST_F(Layouts, TinyImageNetHasItsLabelsInAList) {
  pictures({"train/n1/images/a.png", "train/n1/images/b.png", "train/n2/images/c.png", "val/images/v0.png",
            "val/images/v1.png", "test/images/t.png"});
  folder.write("train/n1/n1_boxes.txt", "a.png\t0\t0\t1\t1\n");
  EXPECT_EQ(load().validation.size(), 1);
  EXPECT_THAT(notices, HasSubstr("whose pictures have no labels"));
  folder.write("val/val_annotations.txt", "v0.png\tn2\t0\t3\t4\t9\nv1.png\tn1\t5\t1\t8\t9\n");
  const Dataset data = load();
  EXPECT_THAT(data.classes, ElementsAre("n1", "n2"));
  EXPECT_THAT(data.validation.labels, ElementsAre(0, 1));
  EXPECT_EQ(data.validation.pixels[2], 5);
}

TEST_F(Layouts, SplitsWithNoClassFoldersAreNoClasses) {
  pictures({"train/cat.1.png", "train/dog.1.png", "test/1.png", "test/2.png"});
  folder.write("train.csv", "");
  EXPECT_TRUE(refuses([&] { load(); }, {"train/ holds no class folders", "train.csv"}));
}

TEST_F(Layouts, ValidationThatCannotBeTrustedIsNamed) {
  pictures({"train/a/1.png", "train/b/2.png", "val/A/3.png", "val/B/4.png"});
  folder.write("val/B/copy.png", folder.read("train/b/2.png"));
  load();
  EXPECT_THAT(notices,
              testing::AllOf(HasSubstr("shares no class"), HasSubstr("1 of the 3 validation images is in the training"),
                             HasSubstr("copy.png")));
}

TEST_F(Layouts, EachFolderCountsOnceWhateverLinksToIt) {
  constexpr int kClasses = 14;
  const auto name = [](int i) { return "set/" + std::string(1, static_cast<char>('m' + i)); };
  for (int i = 0; i < kClasses; ++i) pictures({name(i) + "/1.png", name(i) + "/2.png"});
  for (int i = 0; i < kClasses * kClasses; ++i)
    std::filesystem::create_symlink(folder.path(name(i % kClasses)),
                                    folder.path(name(i / kClasses) + "/to" + std::to_string(i)));
  std::filesystem::create_symlink("z", folder.path("set/latest"));
  const Dataset data = load("set");
  EXPECT_EQ(data.classes.size(), kClasses);
  EXPECT_EQ(data.classes.back(), "z");
  EXPECT_EQ(data.train.size() + data.validation.size(), 2 * kClasses);
}

TEST_F(Layouts, PicturesAndTheirMasksAreNoClasses) {
  for (const auto& [first, second] : {std::pair{"images", "masks"}, {"JPEGImages", "SegmentationClass"}, {"x", "gt"}}) {
    const std::string set = std::string("set_") + second;
    pictures({set + "/" + first + "/1.png", set + "/" + first + "/2.png", set + "/" + second + "/1_mask.png",
              set + "/" + second + "/2_mask.png"});
    EXPECT_TRUE(refuses([&] { load(set); }, {first, second, "segmentation"}));
  }
  pictures({"worn/mask/1.png", "worn/mask/2.png", "worn/face/1.png", "worn/face/2.png"});
  EXPECT_THAT(load("worn").classes, ElementsAre("face", "mask"));
  pictures({"beside/a/images/1.png", "beside/a/images/2.png", "beside/a/masks/1.png", "beside/a/masks/2.png",
            "beside/b/1.png", "beside/b/1_mask.png", "beside/b/2.png"});
  EXPECT_EQ(load("beside").train.size(), 2);
  EXPECT_THAT(notices, HasSubstr("masks of other pictures: 3"));
}

TEST_F(Layouts, FoldersThatDifferInCaseAreOneClass) {
  pictures({"train/Rose/1.png", "train/Rose/2.png", "train/Tulip/3.png", "val/rose/4.png", "val/Tulip /5.png"});
  const Dataset data = load();
  EXPECT_THAT(data.classes, ElementsAre("Rose", "Tulip"));
  EXPECT_THAT(data.validation.labels, testing::UnorderedElementsAre(0, 1));
}

TEST_F(Layouts, ClassesMayHoldTheSplit) {
  pictures({"a/train/1.png", "a/train/2.png", "a/val/3.png", "b/train/4.png", "b/val/5.png"});
  EXPECT_THAT(blues_of(load().validation), ElementsAre(3, 5));
}

TEST_F(Layouts, LongPicturesStayWholeAndKeepTheirShape) {
  for (int i = 0; i < 8; ++i)
    folder.write_image("long/" + std::to_string(i % 2) + "/" + std::to_string(i) + ".png", 640, 40, i);
  const Resizing whole{1, Interpolation::kBilinear, Fit::kStretch, false};
  EXPECT_EQ(load("long").train.format(), (ImageFormat{40, 640, 3, true, whole}));
  options.image_size = 16;
  EXPECT_EQ(load("long").train.format(), (ImageFormat{16, 16, 3, true, whole}));
  options.fit = Fit::kCrop;
  EXPECT_EQ(load("long").train.format(), (ImageFormat{16, 16, 3, true}));
}

}  // namespace
}  // namespace mezzo
