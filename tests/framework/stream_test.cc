#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"
#include "mezzo/tests/support/pictures.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

// Thirteen files of one size, each labelled with its number.
class Streaming : public OnDevice {
 protected:
  Streaming() {
    for (int32_t i = 0; i < 13; ++i) {
      Image picture = gradient_picture(10, 12);
      picture.pixels[i] = 255;
      files.files.push_back(folder.write(std::to_string(i), encode_jpeg(picture, {.lossless = true})));
      held.pixels.insert(held.pixels.end(), picture.pixels.begin(), picture.pixels.end());
      held.labels.push_back(i);
    }
    files.labels = held.labels;
  }

  ScratchFolder folder;
  ImageSet files{10, 12, 3};
  ImageSet held{10, 12, 3};
};
MEZZO_RUN_ON(Streaming, "cpu", "cuda");

TEST_P(Streaming, GivesTheBatchesOfASetInMemoryEagerlyAndReplayed) {
  for (const bool training : {true, false}) {
    const LoaderOptions options{4, training, training, 7, imagenet_statistics()};
    Loader stream(files, device, options);
    Loader memory(held, device, options);
    std::vector<Batch> batches(2);
    CapturedStep step(device, [&] {
      for (Batch& batch : batches) {
        Tensor::zeros({4096}, DType::kFloat32, device);  // a temporary whose memory the next batch must not share
        batch = stream.next();
      }
    });
    for (int i = 0; i < 12; ++i) {
      if (i % 5 == 4) {
        for (Loader* loader : {&stream, &memory}) loader->seek(i);
      }
      step();
      for (const Batch& batch : batches) {
        const Batch expected = memory.next();
        ASSERT_EQ(batch.labels.values(), expected.labels.values());
        ASSERT_EQ(batch.images.values(), expected.images.values());
      }
    }
  }
}

TEST_P(Streaming, TheHostMayRunFarAheadOfTheDevice) {
  const LoaderOptions options{4, true, true, 7, imagenet_statistics()};
  const Tensor square = Tensor::zeros(device.is_cuda() ? Shape{2048, 2048} : Shape{2, 2}, DType::kFloat32, device);
  const auto total_of = [&](const ImageSet& images) {
    Loader loader(images, device, options);
    const Tensor total = Tensor::zeros({4, 10, 12, 3}, DType::kFloat32, device);
    CapturedStep step(device, [&] {
      matmul(square, square);
      total.copy_from(total + loader.next().images);
    });
    for (int i = 0; i < 40; ++i) step();
    return total.values();
  };
  EXPECT_EQ(total_of(files), total_of(held));
}

TEST_P(Streaming, APhotographsCropDependsOnSeedEpochAndImageAlone) {
  files = reformat(files, {5, 5, 3, true});
  const auto crops = [&](int64_t batch_size, uint64_t seed, int64_t epoch) {
    Loader loader(files, device, {batch_size, true, true, seed});
    loader.seek(epoch * loader.batches_per_epoch());
    std::vector<float> all;
    for (int64_t i = 0; i < loader.batches_per_epoch(); ++i)
      std::ranges::copy(loader.next().images.values(), std::back_inserter(all));
    return all;
  };
  EXPECT_EQ(crops(13, 1, 2), crops(1, 1, 2));
  EXPECT_NE(crops(13, 1, 2), crops(13, 1, 3));
  EXPECT_NE(crops(13, 1, 2), crops(13, 2, 2));
}

TEST_P(Streaming, AFileThatGoesBadStopsTrainingAtACheckpoint) {
  MEZZO_NEEDS_BF16(device);
  ResNet model("resnet8", {.classes = 13});
  model.to(device, Precision::kBf16);
  Sgd sgd(model);
  std::vector<int64_t> saved;
  const TrainCallbacks callbacks{.on_epoch = [&](const Progress&) { folder.write("5", "gone"); },
                                 .on_checkpoint = [&](const Progress& at) { saved.push_back(at.status.steps); }};
  const LossFunction loss = [](const Tensor& logits, const Tensor& labels) { return cross_entropy(logits, labels); };
  EXPECT_TRUE(refuses([&] { train(model, sgd, {files, held}, loss, {.epochs = 20, .batch_size = 4}, callbacks); },
                      {folder.path("5")}));
  EXPECT_EQ(saved.back(), sgd.status().steps);
}

}  // namespace
}  // namespace mezzo
