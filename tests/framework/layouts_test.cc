#include <gmock/gmock.h>

#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class Layouts : public testing::Test {
 protected:
  // No two are alike.
  void pictures(const std::vector<std::string>& names) {
    for (const std::string& name : names) folder.write_image(name, 2, 2, ++colour);
  }
  Dataset load(const std::string& name = "", bool multi_label = false) {
    notices.clear();
    return load_dataset(folder.path(name), {.on_notice = [this](const std::string& text) { notices += text; },
                                            .multi_label = multi_label});
  }
  // Each image's blue and its classes, as in "1:a 2:a+b".
  std::string labels_by(const std::string& table, bool multi_label = false) {
    const Dataset data = load(folder.write("labels.csv", table), multi_label);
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
  uint32_t colour = 0;
  std::string notices;
};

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

using LabelTables = Layouts;

TEST_F(LabelTables, MeanTheSameHoweverTheyWereSaved) {
  pictures({"photos/01.png", "photos/02.png", "photos/03.png"});
  for (const char* table :
       {"file,label\nphotos/01.png,\"a, \"\"b\"\"\"\nphotos/02.png,c\nphotos/03.png,c\n",
        "\xEF\xBB\xBFid;breed\r\n01;\"a, \"\"b\"\"\"\r\n02;c\r\n03;c",
        "My dogs, 2024\t\t\n\t\t\n\nName\tKind\t\n01.png\t\"a, \"\"b\"\"\"\t\n\n 02.png \t c\t\n03.png\tc\t\n\t\t\n",
        (",Label,notes,image\r0,\"a, \"\"b\"\"\",\"two\rlines\",photos\\01.png\r"
         "1,c,\"\",photos\\02.png\r2,c,,photos\\03.png\r"),
        "01,\"a, \"\"b\"\"\"\n02,c\n03,c\n03,c\n", "id,c,\"a, \"\"b\"\"\"\n01,0,1\n02,1.0,0.0\n03,TRUE,FALSE\n"})
    EXPECT_EQ(labels_by(table), "1:a, \"b\" 2:c 3:c") << table;
}

TEST_F(LabelTables, MayGiveAnImageSeveralLabels) {
  pictures({"1.png", "2.png", "3.png"});
  for (const char* table :
       {"id,tags\n1,a b\n2,b\n3,\n", "id,tags\n1,b; a\n2,b\n3,\n", "id,tags\n1,\"['a', 'b']\"\n2,['b']\n3,[]\n",
        "id,tags\n1,a\n2,b\n1,b\n3,\n", "id,a,b\n1,1,1\n2,0,1\n3,0,0\n"})
    EXPECT_EQ(labels_by(table, true), "1:a+b 2:b 3:") << table;
  EXPECT_EQ(labels_by("id,a,b\n1,1,1\n2,0,1\n3,0,0\n"), "1:a+b 2:b 3:");
  EXPECT_EQ(labels_by("id,tags\n1,a;b\n2,b\n3,b\n"), "1:a;b 2:b 3:b");
  EXPECT_THAT(notices, HasSubstr("--multi-label"));
}

TEST_F(LabelTables, HonourTheirSplit) {
  pictures({"1.png", "2.png", "3.png", "4.png"});
  EXPECT_EQ(labels_by("split,file,kind\ntrain,1,a\nTrain,2,b\nvalid,3,b\ntest,4,a\n"), "1:a 2:b 3:b");
  EXPECT_THAT(load("labels.csv").validation.labels, ElementsAre(1));
}

TEST_F(LabelTables, NameWhatIsAmbiguousOrWrong) {
  pictures({"a/1.png", "a/2.png", "a/3.png"});
  for (const auto& [table, cause] :
       std::vector<std::pair<std::string, std::string>>{{"id,kind,age\n1,x,4\n2,y,5\n", "kind, age"},
                                                        {"id,kind\n1,x\n2,y\n1,y\n", "rows 2 and 4"},
                                                        {"id,kind\n9,x\n1,x\n2,y\n", "row 2 names"},
                                                        {"id,kind\nlost,x\n1,x\n2,y\n", "row 2 names"},
                                                        {"id,a,b\nlost,1,0\n1,1,0\n2,0,1\n", "row 2 names"},
                                                        {"id,a,b\n1,1,0\n2,0,N/A\n", "row 3 has 'N/A' under b"},
                                                        {"id,kind\n1,x,y\n2,y\n", "row 2 has more cells"},
                                                        {"id,kind\n1,12\" pizza\n2,y\n3,y\n", "quote"},
                                                        {"id,kind,split\n1,x,train\n2,y,later\n", "'later'"},
                                                        {"id,kind\nx,x\n", "no column of it names pictures"},
                                                        {"", "a column of files"},
                                                        {std::string("i\0d\0", 4), "UTF-16"}})
    EXPECT_TRUE(refuses([&] { labels_by(table); }, {"labels.csv", cause}));
  pictures({"b/1.png", "b/2.png", "b/3.png"});
  EXPECT_TRUE(refuses([&] { labels_by("id,kind\n1,x\n2,y\n3,y\n"); }, {"both in"}));
}

}  // namespace
}  // namespace mezzo
