#pragma once

#include <functional>
#include <string>
#include <vector>

#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

// Large ones have 128 by 256 elements. A tile that is alone shares no loads with a neighbour.
enum class Tiles : uint8_t { kLarge, kSmall, kSmallAndAlone };

struct GemmWay {
  std::function<void()> run;
  Tiles tiles;
};

// Which way to do those flops is the fastest on this GPU. The answer is kept on disk under `problem`. Where nothing may
// be timed, it is the first.
size_t fastest_of(const std::string& problem, double flops, const std::vector<GemmWay>& ways);

// What a planned GPU does in place of one.
void plan_library_call(std::string_view library, const std::vector<Tensor>& operands);

}  // namespace mezzo
