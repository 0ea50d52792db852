#include <fmt/format.h>

#include "mezzo/framework/numerics/blame.h"
#include "mezzo/framework/numerics/histogram.h"

namespace mezzo {
namespace {

// What a reader would type.
struct Terms {
  std::string_view bf16;
  std::string_view lower_rate;
  std::string_view clip;
  std::string_view smaller_scale;
};

constexpr Terms kLibraryTerms = {"move the model with to(device, Precision::kBf16)", "lower the optimizer's lr",
                                 "set its clip_norm",
                                 "Give the optimizer's loss_scale a smaller scale, or a lower floor"};
constexpr Terms kCommandLineTerms = {"use --precision bf16", "lower --lr", "set --clip-norm",
                                     "Use a smaller scale (--loss-scale), or a dynamic one with a lower floor"};
constexpr Terms kPythonTerms = {R"(pass precision="bf16")", "lower the optimizer's lr", "pass clip_norm",
                                "Make the loss smaller"};
constexpr Terms kTerms[] = {kLibraryTerms, kCommandLineTerms, kPythonTerms};

std::string widening(const Blame& blame, Wording wording) {
  if (wording == Wording::kPython)
    return blame.layer.empty() ? R"(Pass precision="fp32")"
                               : fmt::format("Keep this layer in FP32 (fp32_layers=[{:?}])", blame.layer);
  const bool as_flags = wording == Wording::kCommandLine;
  if (!blame.layer.empty()) {
    return as_flags ? fmt::format("Keep this layer in FP32 (--layer-precision {}=fp32)", blame.layer)
                    : fmt::format("Keep this layer in FP32 ({}layer({:?}).set_precision(Precision::kFp32))",
                                  blame.model.empty() ? "model." : "that model's ", blame.layer);
  }
  if (blame.site_op.empty()) return "Keep this value in FP32";
  return as_flags
             ? fmt::format("Keep this op in FP32 (--op-precision {}=fp32)", blame.site_op)
             : fmt::format(
                   "Keep this op in FP32 (model.set_precision(parse_op({:?}), Precision::kFp32), or cast its input)",
                   blame.site_op);
}

std::string finding_and_advice(const Blame& blame, Wording wording) {
  const Terms& terms = kTerms[static_cast<int>(wording)];
  const std::string_view value = blame.nan ? "NaN" : "inf";
  const std::string data = "the input data" + (blame.sample.empty() ? "" : fmt::format(" ({})", blame.sample));
  switch (blame.cause) {
    case Cause::kOverflow: {
      const std::string_view subject = blame.pass == Pass::kForward ? "output" : "a gradient";
      const std::string finding = blame.magnitude > kLargestFp16
                                      ? fmt::format("{} reached {:.2g}, above FP16's 65504", subject, blame.magnitude)
                                      : fmt::format("{} is {}, though it is finite in FP32", subject, value);
      if (blame.pass == Pass::kBackward)
        return fmt::format("{}, at loss scale {:g}. {}, or {}.", finding, blame.loss_scale, terms.smaller_scale,
                           terms.bf16);
      return fmt::format("{}. Loss scaling cannot fix a forward overflow. {} or {}. If the loss was rising, {}.",
                         finding, widening(blame, wording), terms.bf16, terms.lower_rate);
    }
    case Cause::kUnderflow:
      return fmt::format("a value is too small for FP16 and becomes 0, of which a later op makes {}. {} or {}.", value,
                         widening(blame, wording), terms.bf16);
    case Cause::kArithmetic:
      return fmt::format(
          "{} even in FP32, so no precision or loss scale can fix it. Look for a division by 0 or a log of 0; else {} "
          "or {}.",
          value, terms.lower_rate, terms.clip);
    case Cause::kBadInput:
      if (blame.magnitude > 0)
        return fmt::format("{} reaches {:.2g}, above FP16's 65504. Normalise the data.", data, blame.magnitude);
      if (blame.op == name_of(Op::kCrossEntropy))
        return fmt::format("the loss is NaN. In {}, a label is no class or a logit is not finite.", data);
      return fmt::format("{} holds {}. This is no overflow; clean the data.", data, value);
    case Cause::kBadWeights:
      if (blame.magnitude > 0) {
        return fmt::format(
            "the weights reach {:.2g}, above FP16's 65504. If they were loaded, check their source or {}; if they were "
            "trained, {}.",
            blame.magnitude, terms.bf16, terms.lower_rate);
      }
      return fmt::format(
          "the weights held {} before the step began. This is no overflow; check where they were loaded from.", value);
    case Cause::kInjected:
      return fmt::format("{} was injected here.", value);
    case Cause::kFp8Scale:
      return fmt::format(
          "the largest value of its {} was {:.3g} where its FP8 scale expected {:.3g}, so {}. The next step measures "
          "its scales anew.",
          blame.tensor, blame.magnitude, blame.expected_magnitude,
          blame.clipped_share > 0 ? fmt::format("{:.2g}% of it was clipped", 100 * blame.clipped_share)
                                  : "it fell below FP8's range");
  }
  return "";
}

}  // namespace

std::string Blame::message(Wording wording) const {
  return fmt::format("{}{}{}, {} ({}): {}", rank ? fmt::format("rank {}, ", *rank) : "",
                     model.empty() ? "" : fmt::format("in {}, ", model), layer.empty() ? "outside the layers" : layer,
                     name_of(pass), op, finding_and_advice(*this, wording));
}

std::string_view name_of(Cause cause) {
  constexpr std::string_view kNames[] = {"overflow", "arithmetic", "bad_input", "bad_weights",
                                         "injected", "fp8_scale",  "underflow"};
  return kNames[static_cast<int>(cause)];
}

}  // namespace mezzo
