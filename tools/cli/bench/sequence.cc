#include "mezzo/framework/autograd/leaf_sink.h"
#include "mezzo/tools/cli/bench/table.h"

namespace mezzo {
namespace {

// As inside a network, where the next op reads each gradient where it lies.
struct Unadded final : LeafSink {
  void expect(const Node&) override {}
  void deliver(const Node&, const Tensor&) override {}
};

// Forward alone, and then with backward.
Record times_of(const Bench& bench, const std::function<Tensor()>& forward, const Tensor& seed) {
  const double alone = bench.microseconds([&] {
    const NoGrad no_grad;
    forward();
  });
  Unadded sink;
  return {{"forward_ms", alone / 1e3},
          {"ms", bench.microseconds([&] { backward_into({.sink = &sink}, forward(), seed); }) / 1e3}};
}

Record joined(Record first, const Record& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

}  // namespace

void bench_lstm_command(const CliRequest& request, Console& console) {
  Bench bench(request, console);
  const int64_t hidden = bench.device.is_cuda() ? 1024 : 64;
  const int64_t steps = bench.device.is_cuda() ? 100 : 10;
  for (const int64_t batch : {1, 64}) {
    for (const Precision precision : {Precision::kFp16, Precision::kFp32}) {
      Lstm layer(hidden, hidden);
      layer.to(bench.device, precision);
      const Tensor x = require_grad(bench.random({batch, steps, hidden}, storage_type(precision)));
      bench.row(
          "lstm",
          joined(
              {{"batch", batch}, {"hidden", hidden}, {"steps", steps}, {"precision", std::string(name_of(precision))}},
              times_of(bench, [&] { return layer(x); }, bench.random(x.shape(), x.dtype()))));
    }
  }
}

void bench_attention_command(const CliRequest& request, Console& console) {
  Bench bench(request, console);
  const int64_t batch = bench.device.is_cuda() ? 32 : 1;
  const int64_t heads = bench.device.is_cuda() ? 12 : 1;
  const std::vector<int64_t> lengths =
      bench.device.is_cuda() ? std::vector<int64_t>{197, 200, 1021, 1024} : std::vector<int64_t>{61, 64};
  for (const std::string mask : {"none", "causal", "padding", "both"}) {
    for (const int64_t length : lengths) {
      const auto draw = [&] { return bench.random({batch, heads, length, 64}, DType::kFloat16); };
      const std::array inputs = {require_grad(draw()), require_grad(draw()), require_grad(draw())};
      AttentionOptions options{.causal = mask == "causal" || mask == "both"};
      if (mask == "padding" || mask == "both")
        options.mask = Tensor::zeros({batch, 1, 1, length}, DType::kFloat32, bench.device);
      bench.row("attention",
                joined({{"batch", batch}, {"heads", heads}, {"length", length}, {"mask", mask}},
                       times_of(bench, [&] { return attention(inputs[0], inputs[1], inputs[2], options); }, draw())));
    }
  }
}

}  // namespace mezzo
