#pragma once

#include "mezzo/tools/cli/bench/commands.h"

namespace mezzo {

// What the benchmarks of single kernels share.
class Bench {
 public:
  Bench(const CliRequest& request, Console& console);

  // The median of seven trials, each a graph of enough runs to take about 5 ms.
  double microseconds(const std::function<void()>& work) const;
  // Normal values. Zeros would run faster than real data does.
  Tensor random(const Shape& shape, DType dtype);
  // Of a large copy on the device, by the driver or a kernel, whichever is faster, counting what is read and what is
  // written.
  double copy_gb_s();

  // A line of a table; a change of `kind` starts a new one. As JSON, `kind` is the event.
  void row(std::string_view kind, const Record& cells);

  Device device;
  Gpu gpu;  // with no peaks, for the CPU

 private:
  Console& console_;
  std::string kind_;
  Tensor pool_;
};

}  // namespace mezzo
