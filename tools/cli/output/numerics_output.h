#pragma once

#include "mezzo/tools/cli/output/console.h"

namespace mezzo {

// One row for each tensor, and the advice.
std::string numerics_table(const NumericsReport& report);

// A JSON line for each tensor; returns the fields of the line that sums them up.
Record log_numerics(const NumericsReport& report, int64_t step, Console& console);

// One self-contained page, with a heat map of layers by exponent.
std::string numerics_page(const NumericsReport& report, std::string_view title);

// The recommended scale and the layers at risk, in a line each.
std::vector<std::string> numerics_advice(const NumericsReport& report);

// Flushed, subnormal, overflowing, headroom and error, as text.
std::vector<std::string> figures_of(const Histogram& histogram, double error);

// Two exponents to a character, with FP16's range between bars.
std::string sketch(const Histogram& histogram);
inline constexpr std::string_view kSketchHeading = "            |2^-24   FP16   2^16 |    ";
// A page's cell with the same, its heading, its style and its legend.
std::string heat_map_of(const Histogram& histogram);
std::string heat_map_heading();
extern const std::string_view kHeatMapStyle;
extern const std::string_view kHeatMapLegend;

// The same for a tensor in FP8.
inline constexpr std::array<std::string_view, 6> kFp8Columns = {"format",       "scale",        "e4m3 clipped",
                                                                "e4m3 flushed", "e5m2 clipped", "e5m2 flushed"};
std::string name_of(const Fp8Numerics& tensor);
std::vector<std::string> figures_of(const Fp8Numerics& tensor);

}  // namespace mezzo
