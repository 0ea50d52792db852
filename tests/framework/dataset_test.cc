#include <sys/stat.h>
#include <zlib.h>

#include <random>

#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/pictures.h"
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
  for (const std::string name : {"a/1.png", "a/2.png", "b/3.png"})
    folder.write_image(name, name[2] - '0' + 6, 9, 0x404040);
  EXPECT_EQ(load_dataset(folder.path()).train.width, 224);
  Loader loader(load_dataset(folder.path(), {.image_size = 5}).validation, Device::cpu(),
                {.batch_size = 1, .statistics = {{0, 0, 0}, {1, 1, 1}}});
  EXPECT_EQ(loader.next().images.values(), std::vector<float>(75, 64));
}

TEST(ImageFolder, NamesWhatIsWrong) {
  const ScratchFolder folder;
  const auto load = [&] { load_dataset(folder.path()); };
  EXPECT_TRUE(refuses([&] { load_dataset(folder.path("absent")); }, {"absent", "no such folder"}));
  EXPECT_TRUE(refuses(load, {"no class folders"}));
  folder.write_image("train/a/1.png", 9, 9, 0);
  EXPECT_TRUE(refuses(load, {"only one class"}));
  folder.write("train/b/2.png", "<html>");
  EXPECT_TRUE(refuses(load, {"2.png", "no JPEG, PNG"}));
  folder.write("train/b/2.png", folder.read("train/a/1.png").substr(0, 45));
  EXPECT_TRUE(refuses(load, {"2.png", "damaged PNG"}));
  folder.write_image("whole.jpg", 9, 9, 0);
  folder.write("train/b/2.png", folder.read("whole.jpg").substr(0, 300));
  EXPECT_TRUE(refuses(load, {"2.png"}));
}

TEST(ImageFolder, LabelsFollowNamesWhereSplitsDiffer) {
  const ScratchFolder folder;
  // "é" as macOS and as Windows store it.
  for (const char* name : {"Train/cafe\u0301/1.png", "Train/tea/1.png", "Train/water/1.png", "val/caf\u00E9/1.png",
                           "val/beer/1.png", "val/water/1.png"})
    folder.write_image(name, 2, 2, 0);
  std::string notices;
  const Dataset data = load_dataset(folder.path(), {.on_notice = [&](const std::string& text) { notices += text; }});
  EXPECT_EQ(data.classes, (Names{"beer", "caf\u00E9", "tea", "water"}));
  EXPECT_EQ(data.train.labels, (Labels{1, 2, 3}));
  EXPECT_EQ(data.validation.labels, (Labels{0, 1, 3}));
  EXPECT_TRUE(notices.starts_with("These classes have validation images but none to train on: beer"));
}

TEST(ImageFolder, GoesByContentAndFollowsLinksOnce) {
  namespace fs = std::filesystem;
  const ScratchFolder folder;
  const std::string picture = folder.write_image("elsewhere/1.png", 2, 2, 0);
  for (const char* name :
       {"set/a/no extension", "set/a/png.JPEG", "set/a/jpeg.webp", "set/a/@eaDir/thumbnail.png", "set/loose.png"})
    folder.write(name, folder.read("elsewhere/1.png"));
  folder.write("set/a/camera.NEF", std::string("II*\0", 4));
  fs::create_symlink(picture, folder.path("set/a/link.png"));
  fs::create_symlink("..", folder.path("set/a/up"));
  fs::create_symlink("../elsewhere", folder.path("set/b"));
  mkfifo(folder.path("set/a/pipe").c_str(), 0600);
  std::string notices;
  const Dataset data =
      load_validation(folder.path("set"), {.on_notice = [&](const std::string& text) { notices += text; }});
  EXPECT_EQ(data.validation.labels, (Labels{0, 0, 0, 0, 1}));
  for (const char* name : {"camera.NEF", "loose.png"}) EXPECT_NE(notices.find(name), std::string::npos) << name;

  fs::create_symlink("gone", folder.path("set/a/broken.png"));
  mkfifo(folder.path("set/a/pipe.jpg").c_str(), 0600);
  EXPECT_TRUE(refuses([&] { load_dataset(folder.path("set")); }, {"broken.png: No such file", "2 files"}));
  EXPECT_EQ(load_dataset(folder.path("set"), {.skip_bad_files = true}).skipped.size(), 3);
}

void write_gzipped(const std::string& path, const std::string& content) {
  gzFile file = gzopen(path.c_str(), "wb");
  gzwrite(file, content.data(), content.size());
  gzclose(file);
}

std::string cifar_record(const std::string& labels) {
  return labels + std::string(1024, 'r') + std::string(1024, 'g') + std::string(1023, 'b') + 'z';
}

TEST(Cifar, ReadsBothEditionsPlainOrGzipped) {
  const ScratchFolder folder;
  for (const char number : {'1', '2', '3', '4'})
    folder.write(std::string("ten/cifar-10-batches-bin/data_batch_") + number + ".bin",
                 cifar_record({static_cast<char>(number - '0')}));
  EXPECT_TRUE(refuses([&] { load_dataset(folder.path("ten")); }, {"data_batch_5.bin is missing"}));
  write_gzipped(folder.path("ten/cifar-10-batches-bin/data_batch_5.bin.gz"), cifar_record({9}) + cifar_record({0}));
  folder.write("ten/cifar-10-batches-bin/test_batch.bin", cifar_record({7}));
  folder.write("ten/cifar-10-batches-bin/batches.meta.txt", "a\r\nb\r\nc\r\nd\r\ne\r\nf\r\ng\r\nh\r\ni\r\nj\r\n\r\n");
  const Dataset ten = load_dataset(folder.path("ten"));
  EXPECT_EQ(ten.train.labels, (Labels{1, 2, 3, 4, 9, 0}));
  EXPECT_EQ(ten.classes.back(), "j");
  EXPECT_EQ(std::string(ten.validation.pixels.end() - 6, ten.validation.pixels.end()), "rgbrgz");

  folder.write("hundred/train.bin", cifar_record({3, 99}));
  folder.write("hundred/test.bin", cifar_record({3, 98}));
  EXPECT_EQ(load_dataset(folder.path("hundred")).validation.labels, Labels{98});
  folder.write("hundred/test.bin", cifar_record({3, 100}));
  EXPECT_TRUE(refuses([&] { load_dataset(folder.path("hundred")); }, {"test.bin", "label 100"}));
  folder.write("hundred/test.bin", cifar_record({3, 1}) + "x");
  EXPECT_TRUE(refuses([&] { load_dataset(folder.path("hundred")); }, {"test.bin", "cut short"}));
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
  write_gzipped(folder.path("t10k-images-idx3-ubyte.gz"), idx({1, 1, 3}, "xyz"));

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

TEST(Readers, DamagedFilesGiveAWholeSetOrAnError) {
  const ScratchFolder folder;
  const std::pair<std::string, std::string> files[] = {
      {"idx/train-images-idx3-ubyte", idx({4, 1, 2}, "abcdefgh")},
      {"idx/train-labels-idx1-ubyte", idx({4}, {0, 0, 1, 1})},
      {"cifar/train.bin", cifar_record({0, 1}) + cifar_record({0, 1})},
      {"images/a/1.jpg", encode_jpeg(gradient_picture(20, 30), {.subsampled = true})},
      {"images/a/2.jpg", encode_jpeg(gradient_picture(20, 30), {.progressive = true})},
      {"images/b/3.jpg", encode_jpeg(gradient_picture(20, 30), {.lossless = true})}};
  for (const auto& [name, content] : files) folder.write(name, content);
  std::mt19937 random(3);
  for (int trial = 0; trial < 600; ++trial) {
    const auto& [name, content] = files[trial % std::size(files)];
    std::string damaged = content;
    damaged[random() % std::min<size_t>(content.size(), 700)] ^= 1 << random() % 8;
    if (random() % 4 == 0) damaged.resize(random() % (content.size() + 9));
    folder.write(name, damaged);
    const std::string set = folder.path(name.substr(0, name.find('/')));
    try {
      const Dataset data = load_dataset(set);
      ASSERT_EQ(data.train.pixels.size(), data.train.streams() ? 0 : data.train.size() * data.train.image_bytes());
      ASSERT_LT(std::ranges::max(data.train.labels), data.classes.size());
    } catch (const InvalidInput& error) {
      ASSERT_TRUE(std::string(error.what()).starts_with(set)) << error.what();
    }
    folder.write(name, content);
  }
}

TEST(Sample, HasTenEvenClasses) {
  const Dataset data = sample_dataset();
  EXPECT_EQ((Shape{data.train.size(), data.validation.size(), data.train.height, data.train.width}),
            (Shape{7000, 1500, 28, 28}));
  EXPECT_EQ(std::ranges::count(data.validation.labels, 9), 150);
}

}  // namespace

}  // namespace mezzo
