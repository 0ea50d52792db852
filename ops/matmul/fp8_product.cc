#include "mezzo/ops/matmul/fp8_product.h"

namespace mezzo {
namespace {

Tensor product_in_fp8(const Fp8Rows& a, const Fp8Rows& b, const Shape& shape, const Tensor& bias = {}) {
  Tensor out = Tensor::empty(shape, DType::kFloat16, a.bytes.device());
  dispatch(out.device(), [&](auto backend) { multiply_fp8(backend, a, b, out, bias); });
  return out;
}

}  // namespace

std::optional<Fp8Product> Fp8Product::choose(Op op, const LinearShape& sizes) {
  // On an H100, FP8 alone saves a seventh of a product with 768 x 768 weights, and a third with 768 x 2304. The rule
  // is the same on every device, so that the CPU shows a GPU's numerics.
  const bool gains = sizes.in * sizes.out >= 1 << 20 && sizes.rows >= 1024;
  const bool fits = sizes.in % kFp8Multiple == 0 && sizes.out % kFp8Multiple == 0;
  std::optional<Fp8Site> site = choose_fp8(op, gains, fits ? "" : "its widths are not multiples of 16");
  if (!site) return std::nullopt;
  return Fp8Product(*std::move(site), sizes, op == Op::kLinear);
}

Fp8Product::Copies Fp8Product::cast(Fp8Tensor which, const Tensor& matrix, int64_t columns, bool straight,
                                    bool transposed) const {
  const Device device = matrix.device();
  const int64_t rows = matrix.numel() / columns;
  const Tensor inverse_scale = Tensor::empty({}, DType::kFloat32, device);
  const auto room = [&](bool wanted, const Shape& shape) {
    return Fp8Rows{wanted ? Tensor::empty(shape, DType::kUInt8, device) : Tensor(), inverse_scale, format_of(which)};
  };
  Copies copies{room(straight, {rows, columns}), room(transposed, {columns, round_up(rows, kFp8Multiple)})};
  const Tensor sightings =
      site_.scales ? site_.scales->sightings : Tensor::zeros({sizeof(Fp8Sighting)}, DType::kUInt8, device);
  const int64_t place = site_.scales ? site_.first + static_cast<int64_t>(which) : 0;
  copies.partial_sums = dispatch(device, [&](auto backend) {
    return cast_to_fp8(
        backend,
        {rows, columns, format_of(which), site_.scales ? site_.scales->scales.data<Fp8Scale>() + place : nullptr,
         sightings.data<Fp8Sighting>() + place, straight ? copies.straight.bytes.data<uint8_t>() : nullptr,
         transposed ? copies.transposed.bytes.data<uint8_t>() : nullptr, inverse_scale.data<float>()},
        matrix);
  });
  if (Fp8Watcher* watcher = thread_context().fp8_watcher; watcher != nullptr && site_.site != nullptr)
    watcher->on_cast(*site_.site, which, matrix, inverse_scale);
  return copies;
}

// Both operands of each product need the summed axis innermost, which is why backward takes the transposes.
Tensor Fp8Product::forward(const Tensor& x, const Tensor& w, const Tensor& bias, const Shape& shape, bool wants_dx,
                           bool wants_dw) {
  const Copies input = cast(Fp8Tensor::kInput, x, sizes_.in, true, wants_dw);
  const Copies weight = cast(Fp8Tensor::kWeight, w, w.size(1), is_linear_ || wants_dx, !is_linear_ || wants_dx);
  x_by_input_ = input.transposed;
  w_by_input_ = is_linear_ ? weight.transposed : weight.straight;
  return product_in_fp8(input.straight, is_linear_ ? weight.straight : weight.transposed, shape, bias);
}

Fp8Product::Backward Fp8Product::backward(const Tensor& dy, const Shape& shape_of_x, bool wants_dx,
                                          bool wants_dw) const {
  if (!wants_dx && !wants_dw) return {};
  const Copies gradient = cast(Fp8Tensor::kGradient, dy, sizes_.out, wants_dx, wants_dw);
  const Tensor dx = wants_dx ? product_in_fp8(gradient.straight, w_by_input_, shape_of_x) : Tensor();
  if (!wants_dw) return {dx, {}, gradient.partial_sums};
  return {dx,
          is_linear_ ? product_in_fp8(gradient.transposed, x_by_input_, {sizes_.out, sizes_.in})
                     : product_in_fp8(x_by_input_, gradient.transposed, {sizes_.in, sizes_.out}),
          gradient.partial_sums};
}

}  // namespace mezzo
