#pragma once

#include <functional>
#include <optional>

#include "mezzo/framework/distributed/group.h"
#include "mezzo/framework/numerics/faults.h"

namespace mezzo {

// Runs the model on one batch, the same at every call, and returns the loss.
using BatchLoss = std::function<Tensor()>;

enum class Cause : uint8_t {
  kOverflow,    // FP32 would hold the value
  kArithmetic,  // not finite in FP32 either
  kBadInput,    // the batch or its labels
  kBadWeights,  // a parameter or a running statistic, before the step began
  kInjected,
  kFp8Scale,   // all was finite, but a tensor left the range that earlier steps had set for it
  kUnderflow,  // FP16 flushed a value to zero, and a later op made inf or NaN of that
};

// Whose terms advice is given in.
enum class Wording : uint8_t { kLibrary, kCommandLine, kPython };

// Where a step first stopped being finite.
struct Blame {
  Cause cause = Cause::kOverflow;
  std::string layer;  // empty outside the model's layers
  std::string op;     // or the parameter or statistic
  Pass pass = Pass::kForward;
  bool nan = false;  // otherwise inf
  // The size that did not fit, where that is known; else 0.
  float magnitude = 0;
  float loss_scale = 1;
  std::optional<int> rank;  // where there are several

  // The op that an override must name: for a cast, the one that asked for it. Empty if there is none.
  std::string site_op;
  // Of bad input: how far through the batch it lies, from 0 to 1, and what the data calls that sample.
  std::optional<double> place_in_batch;
  std::string sample;
  // Of an FP8 scale: "input", "weight" or "gradient", the maximum that the scale was for, and the share that was
  // clipped. With none, the tensor had shrunk out of range.
  std::string tensor;
  float expected_magnitude = 0;
  float clipped_share = 0;

  // In a step that runs several models: the one that has the layer, unless it is the one that trains and has no name.
  std::string model;

  // What happened and what to try, in a few sentences.
  std::string message(Wording wording = Wording::kLibrary) const;
};

std::string_view name_of(Cause cause);
constexpr std::string_view name_of(Pass pass) { return pass == Pass::kForward ? "forward" : "backward"; }

// Runs the batch again, op by op, and changes nothing. Nothing, if all is finite.
std::optional<Blame> find_blame(Module& model, const BatchLoss& loss, float loss_scale = 1);

// On every rank, the blame of the lowest that has one.
std::optional<Blame> share_blame(const Group& group, const std::optional<Blame>& own);

}  // namespace mezzo
