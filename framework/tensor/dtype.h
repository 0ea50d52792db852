#pragma once

#include <cstdint>
#include <string_view>

namespace mezzo {

enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16, kInt32, kUInt8 };

constexpr bool is_half(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }
constexpr bool is_floating(DType dtype) { return dtype == DType::kFloat32 || is_half(dtype); }

constexpr int64_t size_of(DType dtype) {
  if (dtype == DType::kUInt8) return 1;
  return is_half(dtype) ? 2 : 4;
}

constexpr std::string_view name_of(DType dtype) {
  constexpr std::string_view kNames[] = {"fp32", "fp16", "bf16", "int32", "uint8"};
  return kNames[static_cast<int>(dtype)];
}

}  // namespace mezzo
