#include <algorithm>
#include <bit>

#include "mezzo/framework/numerics/tally.h"

namespace mezzo {

double Histogram::headroom_bits() const { return std::log2(static_cast<double>(kLargestFp16) / largest); }

void Histogram::include(const Histogram& other) {
  std::ranges::transform(exponents, other.exponents, exponents.begin(), std::plus());
  for (const auto part : {&Histogram::zeros, &Histogram::nans, &Histogram::infinities, &Histogram::flushed,
                          &Histogram::subnormal, &Histogram::overflowing, &Histogram::count})
    this->*part += other.*part;
  largest = std::max(largest, other.largest);
}

Histogram histogram_of(const Tensor& tensor) {
  std::array<int64_t, kCounters> counts{};
  const Tensor counters = Tensor::zeros({sizeof counts}, DType::kUInt8, tensor.device());
  if (tensor.numel() > 0) dispatch(tensor.device(), [&](auto backend) { tally(backend, tensor, counters); });
  counters.read_bytes(counts.data());
  Histogram histogram{{},
                      counts[kZeros],
                      counts[kNans],
                      counts[kInfinities],
                      counts[kFlushed],
                      counts[kSubnormal],
                      counts[kOverflowing],
                      tensor.numel(),
                      std::bit_cast<float>(static_cast<int32_t>(counts[kLargestBits]))};
  std::copy_n(counts.begin(), histogram.exponents.size(), histogram.exponents.begin());
  return histogram;
}

}  // namespace mezzo
