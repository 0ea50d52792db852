// Memory, streams and threads that a host program shares with Mezzo.

#include <dlpack/dlpack.h>

#include <future>

#include "mezzo/framework/runtime/device/backend.h"
#include "mezzo/framework/runtime/util/shared_library.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Sharing);

TEST_P(Sharing, AWrappedTensorIsTheCallersMemory) {
  const Tensor callers = Tensor::full({1, 2, 2, 8}, 1, DType::kFloat16, device);
  auto owner = std::make_shared<int>();
  const std::weak_ptr<int> watched = owner;
  Tensor wrapped = Tensor::wrap(callers.data(), callers.shape(), callers.dtype(), device, std::move(owner));
  EXPECT_EQ(wrapped.data(), callers.data());

  // A convolution usually waits until its result is read.
  const Tensor y = conv2d(wrapped, Tensor::full({8, 1, 1, 8}, 1, DType::kFloat16, device));
  const std::vector<uint16_t> zeros(32);
  if (!if_cuda(device, [&](auto cuda) { queue_copy(cuda, callers.data(), zeros.data(), 64); }))
    std::ranges::copy(zeros, callers.data<uint16_t>());
  EXPECT_TRUE(has_values(y, std::vector(32, 8.0F)));
  EXPECT_EQ(sum(wrapped).item(), 0);
  EXPECT_FALSE(watched.expired());
  wrapped = {};
  EXPECT_TRUE(watched.expired());

  EXPECT_TRUE(refuses([&] { Tensor::wrap(callers.data<char>() + 1, {1}, DType::kFloat16, device); }, {"multiple of"}));
  EXPECT_TRUE(refuses([&] { Tensor::wrap(nullptr, {1}); }, {"null"}));
  if (!device.is_cuda()) return;
  EXPECT_TRUE(
      refuses([&] { Tensor::wrap(Tensor::zeros({4}).data(), {4}, DType::kFloat32, device); }, {"not on cuda:0"}));
}

TEST_P(Sharing, DlpackGoesBothWaysWithoutACopy) {
  const int64_t before = memory_use(device).current;
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16, DType::kInt32, DType::kUInt8}) {
    const Tensor x = Tensor::full({2, 3}, 7, dtype, device);
    for (const Tensor& back : {from_dlpack(to_dlpack(x)), from_dlpack(to_dlpack_versioned(x))}) {
      EXPECT_EQ(std::tuple(back.data(), back.shape(), back.dtype(), back.device()),
                std::tuple(x.data(), x.shape(), dtype, device));
    }
  }
  EXPECT_TRUE(has_values(from_dlpack(to_dlpack(Tensor::full({}, 7, DType::kFloat16, device))), {7}));
  EXPECT_EQ(memory_use(device).current, before);
}

TEST(Dlpack, WhatCannotBeSharedIsRefusedAndStaysTheCallers) {
  const auto refused = [](const std::function<void(DLManagedTensorVersioned&)>& spoil, const std::string& word) {
    DLManagedTensorVersioned* managed = to_dlpack_versioned(Tensor::zeros({2, 3}));
    spoil(*managed);
    const auto result = refuses([&] { from_dlpack(managed); }, {word});
    managed->deleter(managed);
    return result;
  };
  EXPECT_TRUE(refused([](auto& of) { std::swap(of.dl_tensor.strides[0], of.dl_tensor.strides[1]); }, "contiguous"));
  EXPECT_TRUE(refused([](auto& of) { of.dl_tensor.dtype.bits = 64; }, "64-bit"));
  EXPECT_TRUE(refused([](auto& of) { of.dl_tensor.device.device_type = kDLMetal; }, "neither"));
  EXPECT_TRUE(refused([](auto& of) { of.dl_tensor.shape[0] = -1; }, "0 or more"));
  EXPECT_TRUE(refused([](auto& of) { of.version.major = 2; }, "DLPack 2"));
  EXPECT_TRUE(refused([](auto& of) { of.flags = DLPACK_FLAG_BITMASK_READ_ONLY; }, "read-only"));
}

std::vector<float> trained_weights(Device device, uint64_t seed) {
  const ExecutionScope execution({.deterministic = true});
  manual_seed(seed);
  Sequential model(Conv2d(3, 8, 3), BatchNorm(8), Lambda(relu), Dropout(0.1F), Lambda(global_avg_pool), Linear(8, 2));
  model.to(device);
  AdamW optimizer(model);
  const Tensor images = random_normal({16, 24, 24, 3}).to(device);
  const Tensor targets = random_normal({16, 2}).to(device);
  CapturedStep step(device, [&] {
    optimizer.backward(mse_loss(model(images), targets));
    optimizer.step();
  });
  for (int i = 0; i < 30; ++i) step();
  EXPECT_GT(optimizer.status().updates(), 20);
  return model.parameters().front().tensor.values();
}

TEST_P(Sharing, TwoModelsOnTwoThreadsTrainAsEachDoesAlone) {
  auto first = std::async(std::launch::async, trained_weights, device, 1);
  auto second = std::async(std::launch::async, trained_weights, device, 2);
  const std::array together = {first.get(), second.get()};
  EXPECT_EQ(together[0], trained_weights(device, 1));
  EXPECT_EQ(together[1], trained_weights(device, 2));
}

TEST_P(Sharing, WorkOnTheCallersStreamStaysInOrderWithTheRest) {
  const std::vector<float> expected = trained_weights(device, 1);
  const Tensor square = Tensor::full(device.is_cuda() ? Shape{2048, 2048} : Shape{2, 2}, 1, DType::kFloat32, device);
  const Tensor before = matmul(square, square);
  Tensor inside;
  {
    const StreamScope on_default_stream(device, nullptr);
    run_kernels(device, [](CUstream_st* stream) { EXPECT_EQ(stream, nullptr); });
    inside = matmul(before, square);
    EXPECT_EQ(trained_weights(device, 1), expected);
    inside = matmul(inside, square);
  }
  run_kernels(device, [&](CUstream_st* stream) { EXPECT_EQ(stream != nullptr, device.is_cuda()); });
  EXPECT_EQ(inside.values().back(), square.numel() * square.size(0));
}

TEST(MissingLibrary, IsNamed) {
  EXPECT_TRUE(refuses<MachineError>([] { SharedLibrary("libcudnn.so.999", "cuDNN 999"); },
                                    {"cuDNN 999", "libcudnn.so.999", "LD_LIBRARY_PATH"}));
}

}  // namespace
}  // namespace mezzo
