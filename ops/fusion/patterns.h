#pragma once

#include "mezzo/framework/autograd/origin.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/autograd/tape_pass.h"
#include "mezzo/framework/graph/program.h"
#include "mezzo/ops/attention/task.h"
#include "mezzo/ops/batch_norm/task.h"
#include "mezzo/ops/conv/task.h"
#include "mezzo/ops/dropout/calls.h"
#include "mezzo/ops/elementwise/calls.h"
#include "mezzo/ops/elementwise/sample_scale.h"
#include "mezzo/ops/matmul/fp8/task.h"
#include "mezzo/ops/matmul/task.h"
#include "mezzo/ops/pool/calls.h"
#include "mezzo/ops/row_norm/task.h"

namespace mezzo {

// The function of each row in patterns.cc, by the file that has it.

// written_attention.cc, written_norm.cc, merged_projections.cc
Tensor rewrite_attention(const BatchedMatmulCall& call);
Tensor rewrite_norm(const PointwiseCall& call);
Tensor join_written_norm(const PointwiseCall& call);
AttentionInputsCall::Result merge_projections(const AttentionInputsCall& call);

// constant_factors.cc
Tensor scale_before_relu(const PointwiseCall& call);
Tensor scale_before_linear(const PointwiseCall& call);

// gemm_sums.cc
Tensor sum_linear_layers(const PointwiseCall& call);
Tensor sum_input_gradients(const GradientSumCall& call);

// narrow_layer.cc
LinearGradientsCall::Result gradients_in_one_pass(const LinearGradientsCall& call);

// simpler_convolutions.cc
Tensor pointwise_convolution_as_linear(const PointwiseCall& call);
Tensor groups_as_one_convolution(const ConvCall& call);

// growing_concatenation.cc
Tensor grow_concatenation(const StatisticsCall& call);

// batch_norm_epilogues.cc
Tensor join_batch_norm(const PointwiseCall& call);
Tensor join_batch_norm(const DropPathCall& call);
MomentsCall::Result sum_in_convolution(const MomentsCall& call);
BackwardEpilogueCall::Result epilogue_in_dgrad(const BackwardEpilogueCall& call);

// projected_norm.cc, normalized_depthwise.cc, normalized_pool.cc
Tensor project_norm(const BatchNormCall& call);
Tensor join_projected_norm(const PointwiseCall& call);
Tensor join_projected_norm(const DropPathCall& call);
Tensor normalize_in_depthwise(const ConvCall& call);
MomentsCall::Result sums_from_depthwise(const MomentsCall& call);
Tensor normalize_in_max_pool(const MaxPoolCall& call);

// sample_scale.cc
struct SampleScalingCall {
  using Result = bool;

  const SampleScaling& scaling;
  const Tensor& out;
};
Tensor multiply_samples(const PointwiseCall& call);
Tensor shift_samples(const GlobalPoolGradientCall& call);
bool normalize_in_scaling(const SampleScalingCall& call);
bool normalize_in_sums(const SampleSumsCall& call);
BackwardEpilogueCall::Result scale_samples_through_epilogue(const BackwardEpilogueCall& call);

// gemm_epilogues.cc
bool check_in_gemm(const OverflowCheckCall& call);
bool activate_in_gemm(const Request& request);
bool gated_unit_in_gemm(const Request& request);
bool cast_gated_unit_in_gemm(const Fp8InputCall& call);
Tensor activation_gradient_in_gemm(const ActivationGradientCall& call);
bool gated_unit_gradients_in_gemm(const Request& request);

// row_norm_neighbours.cc
HeldRowsCall::Result add_in_gemm_before_row_norm(const HeldRowsCall& call);
HeldRowsCall::Result add_in_row_norm(const HeldRowsCall& call);
Tensor narrow_in_row_norm(const CastCall& call);
ScaleGradientCall::Result scale_gradients_from_row_norm(const ScaleGradientCall& call);

// fp8_casts.cc
Fp8PrologueCall::Result activate_in_cast(const Fp8PrologueCall& call);
Fp8PrologueCall::Result normalize_in_cast(const Fp8PrologueCall& call);
Fp8LastReadCall::Result cast_in_cross_entropy(const Fp8LastReadCall& call);
bool cast_in_row_norm(const Fp8InputCall& call);
bool cast_in_gemm(const Fp8InputCall& call);
Tensor cast_in_gemm(const Fp8GradientCall& call);
Fp8PrologueCall::Result gate_in_cast(const Fp8PrologueCall& call);
bool cast_gated_unit_gradients(const Fp8GradientsCall& call);

}  // namespace mezzo
