#include <gmock/gmock.h>

#include "mezzo/framework/export/exported_model.h"
#include "mezzo/tests/support/compare.h"
#include "mezzo/tests/support/devices.h"
#include "mezzo/tests/support/scratch_folder.h"

namespace mezzo {
namespace {

MEZZO_DEVICE_SUITE(Export);

std::string ops_of(const ExportedModel& exported) {
  std::string ops;
  for (const OnnxGraph::Step& step : exported.graph.steps) ops += step.op + " ";
  return ops;
}

// `make ecosystem` holds every op's values against onnxruntime.
TEST_P(Export, ImagesStayChannelsFirstAndWeightsKeepTheirNames) {
  Sequential model(Conv2d(3, 4, 3), BatchNorm(4), Lambda(relu), Dropout(),
                   Lambda([](const Tensor& x) { return max_pool2d(x * 2); }), Lambda(global_avg_pool), Linear(4, 2));
  model.to(device);
  const Checkpoint before(model);
  const ExportedModel exported = exported_model(model, Tensor::zeros({1, 6, 8, 3}, DType::kFloat32, device), {});
  EXPECT_EQ(ops_of(exported), "Conv BatchNormalization Relu Mul MaxPool GlobalAveragePool Flatten Gemm Identity ");
  EXPECT_EQ(exported.input.shape, (Shape{-1, 3, 6, 8}));
  EXPECT_EQ(exported.output.shape, (Shape{-1, 2}));
  EXPECT_TRUE(exported.graph.constants.at("0.weight").channels_first);
  EXPECT_TRUE(model.is_training() && Checkpoint(model).tensors == before.tensors);
}

TEST(ExportErrors, NothingThatIdsDecideBecomesAConstant) {
  const auto written = [](const Tensor& y, const Tensor& from) {
    y.copy_from(from);
    return y;
  };
  const auto floats = [](const Tensor& ids) { return cast(ids, DType::kFloat32); };
  for (const auto& function : std::vector<std::function<Tensor(const Tensor&)>>{
           [&](const Tensor& ids) { return floats(ids) * Tensor::from_values(ids.values(), ids.shape()); },
           [&](const Tensor& ids) { return floats(ids.clone()); },
           [&](const Tensor& ids) { return floats(ids.view({ids.size(0), 1, 2})); },
           [&](const Tensor& ids) { return written(Tensor::zeros(ids.shape()), floats(ids)); },
           [&](const Tensor& ids) { return written(floats(ids) * 2, Tensor::zeros(ids.shape())); }}) {
    Sequential model(Lambda{function});
    model.to(Device::cpu());
    EXPECT_TRUE(
        refuses([&] { exported_model(model, Tensor::zeros({1, 2}, DType::kInt32), {}); }, {"layer 0", "outside ops"}));
  }
  Sequential mask(Lambda([&](const Tensor& ids) { return (floats(ids) > 0) * exp(Tensor::zeros({})).item(); }));
  mask.to(Device::cpu());
  EXPECT_EQ(ops_of(exported_model(mask, Tensor::zeros({1, 2}, DType::kInt32), {})), "Cast Less Cast Mul Identity ");
}

TEST(ExportErrors, WhatCannotBeExportedIsNamedWithItsLayer) {
  const std::vector<std::pair<std::function<Tensor(const Tensor&)>, std::string>> cases = {
      {[](const Tensor& x) { return record("mish", x.clone(), {x}, nullptr); }, "the op 'mish'"},
      {[](const Tensor& x) { return dropout(x, 0.5F); }, "the op 'dropout'"},
      {[](const Tensor& x) { return x * sum(x).item(); }, "item()"},
      {[](const Tensor& x) { return x + x.clone(); }, "clone()"},
      {[](const Tensor& x) { return slice(x, 0, 0, x.size(0) - 1); }, "multiple of the batch"},
      {[](const Tensor& x) { return x.size(0) > 2 ? relu(x) : tanh(x); }, "other ops for another batch"}};
  for (const auto& [function, cause] : cases) {
    Sequential model(Linear(2, 2), Lambda(function));
    model.to(Device::cpu());
    EXPECT_TRUE(refuses([&] { exported_model(model, Tensor::zeros({1, 2}), {}); }, {"layer 1", cause}));
  }
}

}  // namespace
}  // namespace mezzo
