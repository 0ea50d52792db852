#include <map>
#include <random>

#include "mezzo/framework/runtime/device/plan_cache.h"
#include "mezzo/framework/runtime/memory/memory_pool.h"
#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

TEST(MemoryPool, BlocksNeverOverlapAndAllComeBack) {
  int segments = 0;
  MemoryPool pool({[&](size_t bytes) { return ++segments, std::malloc(bytes); },
                   [&](void* memory) { --segments, std::free(memory); }},
                  false);
  std::mt19937 random(1);
  std::map<std::byte*, size_t> live;
  for (int i = 0; i < 2000; ++i) {
    if (live.size() > 20) pool.free(live.extract(std::next(live.begin(), static_cast<int>(random() % 20))).key());
    const size_t bytes = 1 + random() % (size_t{1} << random() % 23);
    const auto [block, fresh] = live.emplace(static_cast<std::byte*>(pool.allocate(bytes)), bytes);
    ASSERT_TRUE(fresh);
    ASSERT_TRUE(block == live.begin() || std::prev(block)->first + std::prev(block)->second <= block->first);
    ASSERT_TRUE(std::next(block) == live.end() || block->first + bytes <= std::next(block)->first);
  }
  EXPECT_LT(segments, 30);
  for (const auto& [memory, bytes] : live) pool.free(memory);
  pool.release_unused();
  EXPECT_EQ(segments, 0);
}

TEST(PlanCache, ADamagedEntryCountsAsMissing) {
  const ScratchFolder folder;
  const PlanCache cache(folder.path());
  cache.store("gpu, version 1", "plan\nbody");
  EXPECT_EQ(cache.find("gpu, version 1"), "plan\nbody");
  EXPECT_EQ(cache.find("gpu, version 2"), std::nullopt);

  const std::string file = std::filesystem::directory_iterator(folder.path())->path().filename();
  const std::string whole = folder.read(file);
  for (size_t i = 0; i < whole.size(); ++i) {
    folder.write(file, whole.substr(0, i));
    EXPECT_EQ(cache.find("gpu, version 1"), std::nullopt);
    folder.write(file, std::string(whole).replace(i, 1, "#"));
    EXPECT_EQ(cache.find("gpu, version 1"), std::nullopt);
  }
  cache.store("gpu, version 1", "rebuilt");
  EXPECT_EQ(cache.find("gpu, version 1"), "rebuilt");
}

TEST(PlanCache, AFolderThatCannotBeMadeIsNoError) {
  const ScratchFolder folder;
  const PlanCache cache(folder.write("file", "") + "/plans");
  cache.store("key", "plan");
  EXPECT_EQ(cache.find("key"), std::nullopt);
}

TEST(ParallelFor, CoversEachIndexOnceAndRethrowsTheEarliestFailure) {
  std::vector<int> visits(1000);
  parallel_for(1000, 7, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) ++visits[i];
  });
  EXPECT_EQ(visits, std::vector(1000, 1));
  const auto fail_from_five = [](int64_t i, int64_t) {
    if (i >= 5) throw InvalidInput("at " + std::to_string(i) + ".");
  };
  EXPECT_TRUE(refuses([&] { parallel_for(100, 1, fail_from_five); }, {"at 5."}));
}

MEZZO_DEVICE_SUITE(Capture);

TEST_P(Capture, EveryCallIsOneStep) {
  const Tensor counter = Tensor::zeros({1}, DType::kFloat32, device);
  CapturedStep step(device, [&] { counter.copy_from(counter + 1); });
  for (int i = 1; i <= 4; ++i) {
    step();
    Tensor::full({1}, kNan, DType::kFloat32, device);  // must not land on the graph's memory
    EXPECT_EQ(counter.item(), i);
  }
}

TEST_P(Capture, AHostReadIsAnError) {
  const Tensor x = Tensor::zeros({1}, DType::kFloat32, device);
  CapturedStep step(device, [&] { (x + 1).item(); });
  step();
  EXPECT_TRUE(refuses([&] { step(); }, {"reading a tensor on the host", "captured step"}));
  EXPECT_EQ((x + 2).item(), 2);
}

}  // namespace

}  // namespace mezzo
