#include <map>

#include "mezzo/framework/profile/timeline.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

// A kernel cannot be launched, fill the GPU and drain in much less.
constexpr double kShortKernel = 3;

struct Finding {
  std::string remedy;
  double time_at_stake;
};

// The first that fits.
Finding examine(const ProfileRow& row, const Gpu* gpu) {
  const double gap = std::max(row.time - row.floor(), 0.0);
  if (gpu == nullptr) {
    if (row.is_gemm) return {"Products run on the CPU. A GPU's Tensor Cores are made for them", row.time};
    return {"Passes over memory run on the CPU. Fewer or smaller activations shorten them", row.time};
  }
  if (row.op == "pad")
    return {"Operands are copied to pad them for Tensor Cores. Make channel counts multiples of 8", row.time};
  if (row.floor() < kShortKernel * static_cast<double>(row.kernels))
    return {"Kernels are too short to fill the GPU. A larger batch costs them little more", gap};
  if (const double peak = gpu->peak_tflops(Math::kFp16, Unit::kTensorCoresFp32Sums); row.is_gemm && peak > 0) {
    if (row.math == Math::kFp32 || row.math == Math::kTf32) {
      return {
          fmt::format("Products run in {}. In fp16 they reach the fastest Tensor Core path, and move half the bytes",
                      name_of(row.math)),
          row.time - std::max(row.memory_floor / 2, row.flops / peak / 1e6)};
    }
    if (!row.misaligned.empty())
      return {fmt::format("Rows of {} do not suit Tensor Cores. Make such sizes multiples of 8", row.misaligned), gap};
    if (!row.tensor_cores && !row.is_memory_bound())
      return {"Products run on CUDA cores; each row says why",
              row.time - std::max(row.memory_floor, row.flops / peak / 1e6)};
  }
  if (!row.is_gemm)
    return {"Passes over memory do little arithmetic. Only fewer or smaller activations, or fusion, shorten them",
            row.time};
  if (row.is_memory_bound())
    return {"Products are bound by memory. More channels for each pixel, or more rows, would cost them little", gap};
  return {"Products that are bound by arithmetic stay below its peak, which a GPU's power limit seldom allows", gap};
}

}  // namespace

std::vector<Advice> advise(const Profile& profile, const Gpu* gpu) {
  constexpr size_t kRowsNamed = 3;
  std::map<std::string, std::multimap<double, std::string, std::greater<>>> by_remedy;
  for (const ProfileRow& row : profile.rows) {
    const auto [remedy, time] = examine(row, gpu);
    if (time > 0) by_remedy[remedy].emplace(time, row.name());
  }
  std::vector<Advice> all;
  for (const auto& [remedy, rows] : by_remedy) {
    double total = 0;
    std::vector<std::string> named;
    for (const auto& [time, name] : rows) {
      total += time;
      if (named.size() < kRowsNamed) named.push_back(name);
    }
    const size_t others = rows.size() - named.size();
    all.push_back({total, fmt::format("{}. Most in: {}{}.", remedy, fmt::join(named, "; "),
                                      others > 0 ? fmt::format("; and {} more", others) : "")});
  }
  std::ranges::stable_sort(all, std::greater(), &Advice::time_at_stake);
  return all;
}

}  // namespace mezzo
