#pragma once

#include <cstdint>
#include <string_view>

namespace mezzo {

enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16, kInt32, kUInt8, kInt64, kBool };

constexpr bool is_half(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBFloat16; }
constexpr bool is_floating(DType dtype) { return dtype == DType::kFloat32 || is_half(dtype); }

constexpr int64_t size_of(DType dtype) {
  if (dtype == DType::kUInt8 || dtype == DType::kBool) return 1;
  if (dtype == DType::kInt64) return 8;
  return is_half(dtype) ? 2 : 4;
}

// As PyTorch promotes them.
constexpr DType common_type(DType a, DType b) {
  if (is_floating(a) != is_floating(b)) return is_floating(a) ? a : b;
  if (is_floating(a)) return a == b ? a : DType::kFloat32;
  return size_of(a) > size_of(b) || b == DType::kBool ? a : b;
}

constexpr std::string_view name_of(DType dtype) {
  constexpr std::string_view kNames[] = {"fp32", "fp16", "bf16", "int32", "uint8", "int64", "bool"};
  return kNames[static_cast<int>(dtype)];
}

}  // namespace mezzo
