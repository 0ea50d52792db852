#include <vector>

#include "mezzo/framework/runtime/util/thread_pool.h"
#include "mezzo/framework/tensor/elements.h"
#include "mezzo/framework/tensor/kernels.h"

namespace mezzo {
namespace {

void add_rows(const Tensor& total, const Tensor& addend, const Tensor& places) {
  const int64_t width = addend.size(1);
  const Elements from(addend);
  auto* to = total.data<float>();
  for (const int32_t place : std::span(places.data<int32_t>(), places.numel())) {
    if (place >= 0) std::ranges::transform(from.read(place * width, width), std::span(to, width), to, std::plus());
    to += width;
  }
}

}  // namespace

void fill(Cpu, const Tensor& tensor, float value) {
  const Elements out(tensor);
  parallel_for(tensor.numel(), Elements::kChunk,
               [&](int64_t begin, int64_t end) { out.write(begin, std::vector<float>(end - begin, value)); });
}

void convert(Cpu, const Tensor& from, const Tensor& to) {
  const Elements in(from);
  const Elements out(to);
  parallel_for(to.numel(), Elements::kChunk,
               [&](int64_t begin, int64_t end) { out.write(begin, in.read(begin, end - begin)); });
}

void add_tensors(Cpu, const Tensor& a, const Tensor& b, const Tensor& out) {
  const Elements left(a);
  const Elements right(b);
  const Elements result(out);
  parallel_for(out.numel(), Elements::kChunk, [&](int64_t begin, int64_t end) {
    std::vector<float> sum = left.read(begin, end - begin);
    const std::vector<float> addend = right.read(begin, end - begin);
    for (size_t i = 0; i < sum.size(); ++i) sum[i] += addend[i];
    result.write(begin, sum);
  });
}

void accumulate(Cpu cpu, std::span<const Accumulation> accumulations) {
  for (const auto& [total, addend, reached, places] : accumulations) {
    places.defined() ? add_rows(total, addend, places) : add_tensors(cpu, total, addend, total);
    if (reached != nullptr) *reached = 1;
  }
}

void check_finite(Cpu, const Tensor& x) {
  const Elements in(x);
  const OverflowFlag flag = overflow_flag(x.device());
  parallel_for(x.numel(), Elements::kChunk,
               [&](int64_t begin, int64_t end) { flag.raise_if(!are_finite(in.read(begin, end - begin))); });
}

void convert_watched(Cpu, const Tensor& from, const Tensor& to, bool may_mask) {
  const Elements in(from);
  const Elements out(to);
  const OverflowFlag flag = overflow_flag(to.device());
  parallel_for(to.numel(), Elements::kChunk, [&](int64_t begin, int64_t end) {
    const std::vector<float> given = in.read(begin, end - begin);
    out.write(begin, given);
    const std::vector<float> stored = out.read(begin, end - begin);
    if (are_finite(stored)) return;
    for (size_t i = 0; i < given.size(); ++i) flag.raise_if(overflows_in_cast(given[i], stored[i], may_mask));
  });
}

}  // namespace mezzo
