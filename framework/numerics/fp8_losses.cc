#include "mezzo/framework/numerics/fp8_losses.h"

namespace mezzo {

void Fp8LossMeter::on_cast(const Site& site, Fp8Tensor which, const Tensor& tensor, const Tensor& inverse_scale) {
  const Fp8Format own = format_of(which);
  const float scale = 1 / inverse_scale.item();
  const std::vector<float> values = tensor.alias({std::min<int64_t>(tensor.numel(), 1 << 20)}).values();
  const auto nonzero = static_cast<double>(std::max<int64_t>(std::ssize(values) - std::ranges::count(values, 0), 1));
  const auto losses_in = [&](const Fp8Format& format) {
    // The scale that this format would have taken from the same maximum.
    const float theirs = scale * (format.largest / format.headroom) / (own.largest / own.headroom);
    const auto share = [&](auto is_lost) {
      return static_cast<double>(std::ranges::count_if(values, is_lost)) / nonzero;
    };
    return Fp8Losses{
        share([&](float value) { return std::abs(value * theirs) > format.largest; }),
        share([&](float value) { return value != 0 && format.decode(format.encode(value * theirs)) == 0; })};
  };
  tensors.push_back({site.layer, site.op, std::string(name_of(which)), own.is_e4m3() ? "e4m3" : "e5m2", scale,
                     losses_in(e4m3()), losses_in(e5m2())});
}

}  // namespace mezzo
