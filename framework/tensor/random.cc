#include "mezzo/framework/tensor/random.h"

#include <map>
#include <utility>

#include "mezzo/framework/runtime/capture/capture.h"
#include "mezzo/framework/runtime/context.h"
#include "mezzo/framework/runtime/portable.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/framework/tensor/draws.h"
#include "mezzo/framework/tensor/pass.h"

namespace mezzo {
namespace {

struct OwnDraws : std::map<int, Draws> {
  int rank = 0;
};

template <class FromBits>
Tensor draw(Shape shape, FromBits from_bits) {
  forbid_in_capture("drawing random numbers on the host (randn() and rand() draw on the device)");
  Tensor tensor = Tensor::empty(std::move(shape));
  const uint64_t key = random_bits(random_state().seed, random_state().tensors_drawn++);
  if (thread_context().draws_zeros) {
    tensor.fill(0);
    return tensor;
  }
  auto* values = tensor.data<float>();
  parallel_for(tensor.numel(), 1 << 14, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) values[i] = from_bits(random_bits(key, i));
  });
  return tensor;
}

Tensor draw_on_device(std::string_view op, const Shape& shape, Device device, RandomPass pass) {
  if (is_graph_read()) {
    Attributes attributes = attributes_of_draw(0, device);
    attributes["limits"] = Shape{pass.low, pass.high};
    return as_node({op, {}, attributes}, [&] { return draw_on_device(op, shape, device, pass); });
  }
  name_work(op);
  Tensor tensor =
      Tensor::empty(shape, pass.kind == RandomPass::Kind::kInteger ? DType::kInt32 : DType::kFloat32, device);
  const Tensor key = next_draw_key(device);
  run_pass(device, [&] {
    return RandomPass{pass.kind, pass.low, pass.high, key.data<uint64_t>(), tensor.data(), tensor.numel()};
  });
  return tensor;
}

}  // namespace

RandomState& random_state() { return thread_context().kept<RandomState>(); }

void manual_seed(uint64_t seed) {
  random_state() = {seed};
  for (const auto& [index, draws] : thread_context().kept<OwnDraws>()) draws.counter.fill(0);
}

DrawCounter Draws::read() const {
  DrawCounter values{};
  counter.read_bytes(&values);
  return values;
}

void Draws::seek(uint64_t draw) const {
  const DrawCounter values{draw, draw, draw};
  counter.write_bytes(&values);
}

void Draws::rewind(int64_t micro_batch) const {
  DrawCounter values = read();
  values.next = values.of_this_step = values.of_last_step;
  for (int64_t i = 0; i < micro_batch; ++i) values.next = first_draw_of_next_batch(values.next);
  counter.write_bytes(&values);
}

const Draws& thread_draws(Device device) {
  auto& all = thread_context().kept<OwnDraws>();
  if (!all.contains(device.index())) all.emplace(device.index(), Draws::on(device, 0));
  Draws& own = all.at(device.index());
  own.seed = ~random_bits(random_state().seed, 0);  // no model's
  return own;
}

const Draws& draws_on(Device device) {
  const Draws* of_model = thread_context().draws;
  return of_model != nullptr && of_model->counter.device() == device ? *of_model : thread_draws(device);
}

void set_rank_of_draws(int rank) {
  if (std::exchange(thread_context().kept<OwnDraws>().rank, rank) != rank) outdate_captured_steps();
}

Attributes attributes_of_draw(float number, Device device) {
  return {{"probability", number}, {"seed", static_cast<int64_t>(draws_on(device).seed)}};
}

Tensor next_draw_key(Device device) {
  const Draws& draws = draws_on(device);
  draws.is_used = true;
  Tensor key = Tensor::empty({sizeof(uint64_t)}, DType::kUInt8, device);
  const uint64_t seed = random_bits(~draws.seed, thread_context().kept<OwnDraws>().rank);
  run_pass(device, [&] { return KeyPass{seed, draws.counter.data<DrawCounter>(), key.data<uint64_t>()}; });
  return key;
}

Tensor random_uniform(Shape shape, float low, float high) {
  return draw(std::move(shape), [=](uint64_t bits) { return low + (high - low) * uniform_of(bits); });
}

Tensor random_normal(Shape shape, float deviation) {
  return draw(std::move(shape),
              [=](uint64_t bits) { return deviation * normal_radius_of(bits) * normal_cosine_of(bits); });
}

Tensor rand(const Shape& shape, Device device) {
  return draw_on_device("rand", shape, device, {RandomPass::Kind::kUniform});
}

Tensor randn(const Shape& shape, Device device) {
  return draw_on_device("randn", shape, device, {RandomPass::Kind::kNormal});
}

Tensor randint(int32_t low, int32_t high, const Shape& shape, Device device) {
  require(low < high, "randint: there is no number from {} up to {}", low, high);
  return draw_on_device("randint", shape, device, {RandomPass::Kind::kInteger, low, high});
}

}  // namespace mezzo
