#include <cmath>

#include "mezzo/framework/profile/html.h"
#include "mezzo/framework/profile/profile.h"

namespace mezzo {
namespace {

// Whole powers of ten that take in the values, laid along so many pixels.
struct LogAxis {
  LogAxis(const std::vector<double>& values, double from_pixel, double to_pixel)
      : low(std::floor(std::log10(std::ranges::min(values)))),
        high(std::max(std::ceil(std::log10(std::ranges::max(values) * 1.2)), low + 1)),
        from(from_pixel),
        to(to_pixel) {}

  double at(double value) const { return from + (to - from) * (std::log10(value) - low) / (high - low); }

  double low;
  double high;
  double from;
  double to;
};

std::string line(double x1, double y1, double x2, double y2, std::string_view colour) {
  return fmt::format("<line x1='{:.1f}' y1='{:.1f}' x2='{:.1f}' y2='{:.1f}' stroke='{}'/>\n", x1, y1, x2, y2, colour);
}

std::string label(double x, double y, std::string_view anchor, std::string_view text,
                  std::string_view colour = "#1b1f24") {
  return fmt::format("<text x='{:.1f}' y='{:.1f}' text-anchor='{}' fill='{}'>{}</text>\n", x, y, anchor, colour,
                     escaped(text));
}

double tflops_of(const ProfileRow& row) { return row.flops / row.time / 1e6; }

}  // namespace

std::string roofline_plot(const Profile& profile) {
  constexpr std::string_view kProducts = "#0b5cad";
  constexpr std::string_view kOthers = "#c2570c";
  const double slope = profile.bandwidth_gb_s / 1e3;
  std::vector<const ProfileRow*> shown;
  std::vector<double> intensities = {1};
  std::vector<double> rates = {slope > 0 ? slope / 10 : 1};
  for (const ProfileRow& row : profile.rows) {
    // The shortest rows would stretch the axes, and tell nothing.
    if (row.intensity() <= 0 || row.time <= 0.0005 * profile.kernel_time) continue;
    shown.push_back(&row);
    intensities.push_back(row.intensity());
    rates.push_back(tflops_of(row));
  }
  for (const Roof& roof : profile.roofs) {
    intensities.push_back(roof.tflops / slope);
    rates.push_back(roof.tflops);
  }
  const LogAxis x(intensities, 70, 800);
  const LogAxis y(rates, 410, 30);

  std::string svg =
      "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 820 460' width='820' height='460' font-family='sans-serif' "
      "font-size='12' role='img' aria-label='Roofline'>\n<rect width='820' height='460' fill='#fff'/>\n";
  for (auto power = static_cast<int>(x.low); power <= x.high; ++power) {
    const double value = std::pow(10, power);
    svg += line(x.at(value), y.from, x.at(value), y.to, "#e3e6ea") +
           label(x.at(value), y.from + 16, "middle", fmt::format("{:g}", value));
  }
  for (auto power = static_cast<int>(y.low); power <= y.high; ++power) {
    const double value = std::pow(10, power);
    svg += line(x.from, y.at(value), x.to, y.at(value), "#e3e6ea") +
           label(x.from - 6, y.at(value) + 4, "end", fmt::format("{:g}", value));
  }
  svg += label((x.from + x.to) / 2, y.from + 38, "middle", "FLOPs for each byte") +
         label(x.from - 6, y.to - 14, "end", "TFLOP/s");
  svg += label(x.from + 20, y.to - 14, "start", "Products", kProducts) +
         label(x.from + 90, y.to - 14, "start", "Other ops", kOthers);
  svg += label(x.to, y.to - 14, "end",
               fmt::format("The slope is {:.0f} GB/s; a circle's area is its time", profile.bandwidth_gb_s));

  for (const ProfileRow* row : shown) {
    svg += fmt::format(
        "<circle cx='{:.1f}' cy='{:.1f}' r='{:.1f}' fill='{}' fill-opacity='.45'><title>{}: {:.1f} "
        "us</title></circle>\n",
        x.at(row->intensity()), y.at(tflops_of(*row)), 1.5 + 45 * std::sqrt(row->time / profile.kernel_time),
        row->is_gemm ? kProducts : kOthers, escaped(row->name()), row->time);
  }
  for (const Roof& roof : profile.roofs) {
    const double start = std::max(std::pow(10, x.low), std::pow(10, y.low) / slope);
    const double ridge = x.at(roof.tflops / slope);
    const double top = y.at(roof.tflops);
    svg += line(x.at(start), y.at(start * slope), ridge, top, "#1b1f24") + line(ridge, top, x.to, top, "#1b1f24");
    svg += label(x.to - 4, top - 5, "end", fmt::format("{}, {:.3g} TFLOP/s", roof.unit, roof.tflops));
  }
  return svg + "</svg>\n";
}

}  // namespace mezzo
