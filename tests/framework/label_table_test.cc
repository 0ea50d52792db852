#include "mezzo/tests/framework/layouts.h"

namespace mezzo {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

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
  for (const auto& [table, cause] : std::vector<std::pair<std::string, std::string>>{
           {"id,kind,age\n1,x,4\n2,y,5\n", "kind, age"},
           {"id,kind\n1,x\n2,y\n1,y\n", "rows 2 and 4"},
           {"id,kind\n9,x\n1,x\n2,y\n", "row 2 names"},
           {"id,kind\nlost,x\n1,x\n2,y\n", "row 2 names"},
           {"id,a,b\nlost,1,0\n1,1,0\n2,0,1\n", "row 2 names"},
           {"id,a,b\n1,1,0\n2,0,N/A\n", "row 3 has 'N/A' under b"},
           {"id,kind\n1,x,y\n2,y\n", "row 2 has more cells"},
           {"id,kind\n1,\"12 pizza\n2,y\n3,y\n", "quote"},
           {"id,label,notes\n1,x,\"\n2,y,\"\n3,y,\n", "row 2 has a quote"},
           {"id,label,notes\n1,x,\"big\n2,y,\"small\n3,y,\n", "quote"},
           {"id,kind\n1,bl\xE9\n2,y\n3,y\n", "not UTF-8"},
           {"a,b,label\n1,2,x\n2,3,y\n3,1,y\n", "--file-column"},
           {"id,label,is_valid\n1,x,True\n2,y,True\n3,y,True\n", "--split-column"},
           {"id,kind,split\n1,x,train\n2,y,later\n", "'later'"},
           {"id,kind\nx,x\n", "no column of it names pictures"},
           {"", "a column of files"},
           {std::string("i\0d\0", 4), "UTF-16"}})
    EXPECT_TRUE(refuses([&] { labels_by(table); }, {"labels.csv", cause}));
  pictures({"b/1.png", "b/2.png", "b/3.png"});
  EXPECT_TRUE(refuses([&] { labels_by("id,kind\n1,x\n2,y\n3,y\n"); }, {"both in"}));
}

TEST_F(LabelTables, AQuoteWithinACellIsACharacter) {
  numbered_pictures(4);
  EXPECT_EQ(
      labels_by("id,label,notes\n0,a,a 5\" scratch\n1,a,\n2,12\" pizza,a 7\" dent\n3,12\" pizza,\"\"\"so\"\", so\"\n"),
      "1:a 2:a 3:12\" pizza 4:12\" pizza");
}

TEST_F(LabelTables, RowNumbersAreNotTheFiles) {
  numbered_pictures(4);
  for (const std::string first : {"index", "Unnamed: 0", "", "No."})
    EXPECT_EQ(labels_by(first + ",id,kind\n0,3,a\n1,2,a\n2,1,b\n3,0,b\n"), "1:b 2:b 3:a 4:a") << first;
  EXPECT_EQ(labels_by("id,label,Unnamed: 0\n3,0,0\n2,0,1\n1,1,2\n0,1,3\n"), "1:1 2:1 3:0 4:0");
  EXPECT_EQ(labels_by("id,a,b\n3.0,1.00E+00,0\n2.0,1,0\n1.0,0,1\n0.0,0,1\n"), "1:b 2:b 3:a 4:a");
  options.skip_bad_files = true;
  EXPECT_EQ(labels_by("index,id,label\n0,3,a\n1,2,a\n2,9,b\n3,0,b\n"), "1:b 3:a 4:a");
  options.file_column = "b";
  EXPECT_EQ(labels_by("a,b,label\n0,3,x\n1,2,x\n2,1,y\n3,0,y\n"), "1:y 2:y 3:x 4:x");
}

TEST_F(LabelTables, TellClassesFromSpellingsAndFromMissingLabels) {
  numbered_pictures(16);
  for (const auto& [cells, classes] : std::vector<std::pair<std::vector<std::string>, std::vector<std::string>>>{
           {{"cat", "dog", "NA", "nan", "#N/A", "NULL", "?", "-1"}, {"cat", "dog"}},
           {{"0", "1", "1.0", "0.0"}, {"0", "1"}},
           {{"1.0", "2.0", "NaN", "-1.0"}, {"1", "2"}},
           {{"Rose", "Rose", "rose", "Rose\u00A0", "wild\u00A0ÉLM", "wild élm", "wild élm", "\uFEFFRose"},
            {"Rose", "wild élm"}},
           {{"-1", "1"}, {"-1", "1"}},
           {{"-1", "0", "1", "1"}, {"-1", "0", "1"}},
           {{"A", "a", "B", "b"}, {"A", "B", "a", "b"}},
           {{"AA", "Aa", "aa", "aa"}, {"AA", "Aa", "aa"}},
           {{"EU", "AS", "NA", "SA"}, {"AS", "EU", "NA", "SA"}},
           {{"None", "Mild"}, {"Mild", "None"}},
           {{"1.1", "1.10"}, {"1.1", "1.10"}},
           {{"+", "-"}, {"+", "-"}}})
    EXPECT_EQ(load_table(table_of("id,label", 16, [&](int i) { return cells[i % cells.size()]; })).classes, classes);
}

TEST_F(LabelTables, AModelsOwnClassesAreTakenAsTheyAreSpelt) {
  numbered_pictures(6);
  options.classes = {"NA", "Rose", "rose", "Tulip"};
  EXPECT_EQ(labels_by("id,label\n0,NA\n1,Rose\n2,rose\n3,TULIP\n4,nan\n5,NA\n"), "1:NA 2:Rose 3:rose 4:Tulip 6:NA");
}

TEST_F(LabelTables, TestRowsWithNoLabelsArePassedOver) {
  numbered_pictures(12);
  for (const std::string blank : {"-1", "unknown", "", "nan"}) {
    const Dataset data = load_table(table_of(
        "id,label,split", 12, [&](int i) { return i < 8 ? std::to_string(i % 2) + ",train" : blank + ",test"; }));
    EXPECT_THAT(data.classes, ElementsAre("0", "1")) << blank;
    EXPECT_EQ(data.train.size() + data.validation.size(), 8) << blank;
  }
  for (const auto& [header, filled, blank] : {std::tuple{"id,a,b,split", "1,1", ","},
                                              {"id,a,b,split", "1,1", "0,0"},
                                              {"id,a,b,split", "1,1", "-1,-1"},
                                              {"id,tags,split", "a b", ""}}) {
    const Dataset data = load_table(
        table_of(header, 12,
                 [&](int i) { return i < 8 ? std::string(filled) + ",train" : blank + std::string(",test"); }),
        true);
    EXPECT_EQ(data.train.size() + data.validation.size(), 8) << blank;
  }
}

TEST_F(LabelTables, HonourAColumnThatMarksAPart) {
  numbered_pictures(6);
  for (const auto& [name, held, kept] :
       {std::tuple{"is_valid", "True", "False"}, {"isTest", "1", "0"}, {"is_train", "no", "yes"}}) {
    for (const std::string labels : {"label", "kind", "a,b"}) {
      const Dataset data = load_table(table_of("id," + labels + "," + name + ",Remarks", 6, [&](int i) {
        const std::string cells = labels == "a,b" ? (i % 2 == 0 ? "1,0," : "0,1,") : (i % 2 == 0 ? "a," : "b,");
        return cells + (i < 2 ? held : kept) + (i == 3 ? ",blurred" : ",");
      }));
      EXPECT_THAT(data.classes, ElementsAre("a", "b")) << name << labels;
      EXPECT_THAT(blues_of(data.validation), ElementsAre(1, 2)) << name << labels;
      EXPECT_THAT(notices, HasSubstr("the split from " + std::string(name) + ". Not used: Remarks"));
    }
  }
  EXPECT_THAT(load_table(table_of("id,bus,train", 6, [](int i) { return i < 3 ? "1,0" : "0,1"; })).classes,
              ElementsAre("bus", "train"));
}

TEST_F(LabelTables, GiveEitherHeldOutPart) {
  numbered_pictures(4);
  const std::string table = folder.write("a.csv", "id,label,split\n0,a,train\n1,b,val\n2,a,test\n3,b,test\n");
  EXPECT_EQ(load_validation(table).validation.size(), 1);
  EXPECT_EQ(load_validation(table, {.part = DataPart::kTest}).validation.size(), 2);
  EXPECT_TRUE(
      refuses([&] { load_validation(folder.write("b.csv", "id,label\n0,a\n1,b\n"), {.part = DataPart::kTest}); },
              {"no test part"}));
}

TEST_F(LabelTables, TakeTheNamedLabelsOrTheNamesBesideTheNumbers) {
  numbered_pictures(6);
  const auto row = [](int i) { return std::string(i < 3 ? "7,cat," : "9,dog,") + (i % 2 == 0 ? "old" : "young"); };
  EXPECT_THAT(load_table(table_of("id,class_id,class_name,notes", 6, row)).classes, ElementsAre("cat", "dog"));
  options.label_column = "Age";
  EXPECT_THAT(load_table(table_of("id,number,label,age", 6, row)).classes, ElementsAre("old", "young"));
  EXPECT_TRUE(refuses([&] { load_table(table_of("id,x,y,z", 6, row)); }, {"no column 'Age'", "x, y, z"}));
}

TEST_F(LabelTables, MeasurementsAreNoClasses) {
  numbered_pictures(60);
  for (const auto& cell : std::vector<std::function<std::string(int)>>{
           [](int i) { return std::to_string(i) + ".37"; }, [](int i) { return std::to_string(i / 2) + ".5"; },
           [](int i) { return std::to_string(i * 7); }, [](int i) { return std::to_string(i) + ".3 mm"; }})
    EXPECT_TRUE(refuses([&] { load_table(table_of("id,length", 60, cell)); }, {"length holds measurements"}));
  EXPECT_EQ(load_table(table_of("id,stars", 60, [](int i) { return std::to_string(i % 4) + ".5"; })).classes.size(), 4);
}

}  // namespace
}  // namespace mezzo
