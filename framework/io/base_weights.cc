#include "mezzo/framework/io/base_weights.h"

#include <zlib.h>

#include <ranges>

#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/io/json.h"
#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

constexpr const char* kBaseKey = "mezzo.base";

uint64_t checksum_of_values(const Tensor& parameter) {
  constexpr int64_t kPiece = 1 << 20;
  const Tensor values = moved(without_fetching(parameter), Device::cpu());
  const auto* bytes = static_cast<const Bytef*>(own_address(values));
  const int64_t size = values.bytes();
  std::vector<uint64_t> pieces((size + kPiece - 1) / kPiece);
  parallel_for(size, kPiece,
               [&](int64_t begin, int64_t end) { pieces[begin / kPiece] = crc32_z(0, bytes + begin, end - begin); });
  uint64_t sum = 0;
  for (int64_t i = 0; i < std::ssize(pieces); ++i)
    sum = crc32_combine(sum, pieces[i], std::min(kPiece, size - i * kPiece));
  return sum;
}

}  // namespace

void mark_as_base(Module& module) {
  for (const NamedTensor& parameter : module.parameters())
    module.base_checksums[&parameter.tensor.impl()] = checksum_of_values(parameter.tensor);
}

std::map<std::string, uint64_t> unchanged_base(const Module& model) {
  std::map<const TensorImpl*, uint64_t> marked;
  model.visit([&](const Module& layer) { marked.insert(layer.base_checksums.begin(), layer.base_checksums.end()); });
  std::map<std::string, uint64_t> base;
  for (const auto& [name, parameter] : model.parameters()) {
    const auto mark = marked.find(&parameter.impl());
    if (mark != marked.end() && !requires_grad(parameter) && checksum_of_values(parameter) == mark->second)
      base[name] = mark->second;
  }
  return base;
}

std::set<std::string> write_base(const Module& model, Checkpoint& into) {
  const std::map<std::string, uint64_t> base = unchanged_base(model);
  if (!base.empty()) into.metadata[kBaseKey] = nlohmann::json(base).dump();
  const auto names = std::views::keys(base);
  return {names.begin(), names.end()};
}

std::set<std::string> check_base(const Module& model, const Checkpoint& checkpoint) {
  if (!checkpoint.metadata.contains(kBaseKey)) return {};
  const auto base = nlohmann::json::parse(checkpoint.metadata.at(kBaseKey), nullptr, false);
  require(base.is_object(), "{}: its {} is damaged", checkpoint.source, kBaseKey);
  std::set<std::string> names;
  for (const auto& [name, parameter] : model.parameters()) {
    if (!base.contains(name)) continue;
    require(base[name] == checksum_of_values(parameter),
            "{}: its adapters were trained on other base weights: {} differs. It does not hold the base, so load the "
            "one that the run began with",
            checkpoint.source, name);
    names.insert(name);
  }
  for (const auto& entry : base.items())
    require(names.contains(entry.key()), "{}: its base has {}, which this model has not", checkpoint.source,
            entry.key());
  return names;
}

}  // namespace mezzo
