#include <zlib.h>

#include "mezzo/framework/data/image.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

using Names = std::vector<std::string>;
using Labels = std::vector<int32_t>;

TEST(ImageFolder, ReadsSplitsOfPngAndJpegAndPassesOverStrayFiles) {
  const ScratchFolder folder;
  folder.write_image("train/cat/a.png", 6, 4, 0x102030);
  folder.write_image("train/dög/more/b.JPG", 6, 4, 0x808080);
  folder.write_image("test/dög/c.png", 6, 4, 0);
  for (const char* stray : {"train/cat/._a.png", "train/cat/Thumbs.db", "train/.DS_Store", "train/notes/a.txt"})
    folder.write(stray, "x");
  const Dataset data = load_dataset(folder.path());
  EXPECT_EQ(data.classes, (Names{"cat", "dög"}));
  EXPECT_EQ(data.train.labels, (Labels{0, 1}));
  EXPECT_EQ(data.validation.labels, Labels{1});
  EXPECT_EQ((Shape{data.train.height, data.train.width, data.train.channels}), (Shape{4, 6, 3}));
  EXPECT_EQ((Shape{data.train.pixels[0], data.train.pixels[1], data.train.pixels[2], data.train.pixels.back()}),
            (Shape{16, 32, 48, 128}));
}

TEST(ImageFolder, SplitsClassesAloneBySeed) {
  const ScratchFolder folder;
  for (uint32_t i = 0; i < 40; ++i)
    folder.write_image((i % 2 == 0 ? "bus/" : "train/") + std::to_string(i) + ".png", 1, 1, i);
  const Dataset data = load_dataset(folder.path());
  EXPECT_EQ(data.classes, (Names{"bus", "train"}));
  EXPECT_EQ(data.train.size(), 36);
  EXPECT_EQ(data.validation.labels, (Labels{0, 0, 1, 1}));
  EXPECT_EQ(data.validation.pixels, load_dataset(folder.path()).validation.pixels);
  EXPECT_NE(data.validation.pixels, load_dataset(folder.path(), {.seed = 1}).validation.pixels);
}

TEST(ImageFolder, BringsMixedSizesToOne) {
  const ScratchFolder folder;
  for (const std::string name : {"a/1.png", "a/2.png", "b/3.png"}) folder.write_image(name, name[2] - '0', 9, 0x404040);
  EXPECT_EQ(load_dataset(folder.path()).train.width, 224);
  EXPECT_EQ(load_dataset(folder.path(), {.image_size = 5}).validation.pixels, std::vector<uint8_t>(75, 64));
}

TEST(ImageFolder, NamesWhatIsWrong) {
  const ScratchFolder folder;
  const auto load = [&] { load_dataset(folder.path()); };
  EXPECT_TRUE(refuses([&] { load_dataset(folder.path("absent")); }, {"absent", "no such folder"}));
  EXPECT_TRUE(refuses(load, {"no class folders"}));
  folder.write_image("train/a/1.png", 9, 9, 0);
  EXPECT_TRUE(refuses(load, {"only one class"}));
  folder.write("train/b/2.png", "<html>");
  EXPECT_TRUE(refuses(load, {"2.png", "neither a JPEG nor a PNG"}));
  folder.write("train/b/2.png", folder.read("train/a/1.png").substr(0, 45));
  EXPECT_TRUE(refuses(load, {"2.png", "damaged PNG"}));
  folder.write_image("whole.jpg", 9, 9, 0);
  folder.write("train/b/2.png", folder.read("whole.jpg").substr(0, 300));
  EXPECT_TRUE(refuses(load, {"2.png"}));
  folder.write_image("val/c/3.png", 9, 9, 0);
  EXPECT_TRUE(refuses(load, {"val/c", "no class of this name"}));
}

TEST(Resize, CropsTheCentreAndAveragesStripes) {
  Image stripes{8, 24, 1};
  for (int i = 0; i < 8 * 24; ++i) stripes.pixels.push_back(i % 24 < 4 || i % 24 >= 20 ? 255 : i % 2 * 100);
  EXPECT_EQ(fit_to_square(stripes, 2).pixels, std::vector<uint8_t>(4, 50));
}

std::string idx(const std::vector<char>& sizes, const std::string& elements) {
  std::string file = {0, 0, 8, static_cast<char>(sizes.size())};
  for (const char size : sizes) file += {0, 0, 0, size};
  return file + elements;
}

TEST(Idx, ReadsPlainAndGzippedFiles) {
  const ScratchFolder folder;
  folder.write("train-images.idx3-ubyte", idx({2, 1, 3}, "abcdef"));
  folder.write("train-labels-idx1-ubyte", idx({2}, {2, 0}));
  folder.write("t10k-labels-idx1-ubyte", idx({1}, {1}));
  const std::string images = idx({1, 1, 3}, "xyz");
  gzFile file = gzopen(folder.path("t10k-images-idx3-ubyte.gz").c_str(), "wb");
  gzwrite(file, images.data(), images.size());
  gzclose(file);

  const Dataset data = load_dataset(folder.path());
  EXPECT_EQ(data.classes, (Names{"0", "1", "2"}));
  EXPECT_EQ(data.train.labels, (Labels{2, 0}));
  EXPECT_EQ(data.validation.pixels, (std::vector<uint8_t>{'x', 'y', 'z'}));
}

TEST(Idx, NamesWhatIsWrong) {
  const ScratchFolder folder;
  const auto load_with = [&](const std::string& images) {
    return [&, images] {
      folder.write("train-images-idx3-ubyte", images);
      load_dataset(folder.path());
    };
  };
  EXPECT_TRUE(refuses(load_with(""), {"train-labels-idx1-ubyte is missing"}));
  folder.write("train-labels-idx1-ubyte", idx({2}, {1, 0}));
  EXPECT_TRUE(refuses(load_with("<html>"), {"train-images", "not an IDX file"}));
  EXPECT_TRUE(refuses(load_with(idx({2, 1, 2}, "abc")), {"cut short"}));
  EXPECT_TRUE(refuses(load_with(idx({2, 1, 2}, "abcde")), {"longer"}));
  EXPECT_TRUE(refuses(load_with(idx({3, 1, 1}, "abc")), {"2 labels for 3 images"}));
  EXPECT_TRUE(refuses(load_with(idx({2, 1, 1}, "").replace(8, 8, 8, '\xFF')), {"train-images", "limit"}));
}

TEST(Sample, HasTenEvenClasses) {
  const Dataset data = sample_dataset();
  EXPECT_EQ((Shape{data.train.size(), data.validation.size(), data.train.height, data.train.width}),
            (Shape{7000, 1500, 28, 28}));
  EXPECT_EQ(std::ranges::count(data.validation.labels, 9), 150);
}

}  // namespace

}  // namespace mezzo
