#pragma once

#include "mezzo/models/conversion/inference_graph.h"

namespace mezzo {

// A value for each of the graph's inputs. Throws InvalidInput, with what the model wants, if the batch has other names,
// types or shapes.
OnnxValues read_batch(const InferenceGraph& net, const OnnxInputs& inputs, size_t batch);

// Throws InvalidInput if there are no inputs, or the options make no sense.
void check_request(const OnnxInputs& inputs, const ConversionOptions& options);

// The same inputs, where one batch has become two if the model takes any number of rows.
OnnxInputs in_two_or_more(const InferenceGraph& net, const OnnxInputs& inputs);

}  // namespace mezzo
