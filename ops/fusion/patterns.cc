#include "mezzo/ops/fusion/patterns.h"

#include "mezzo/framework/graph/patterns.h"

namespace mezzo {
namespace {

// A row has the ops that run as one, and the function that checks for them and runs the kernel. It is tried when the
// last of those ops offers that call. Rows for the same call are tried in order.
template <class Call>
void row(std::string_view ops, typename Call::Result (*apply)(const Call&)) {
  patterns_for<Call>().push_back({ops, apply});
}

// clang-format off
[[maybe_unused]] const bool kHasRows = [] {
  // Ops that were written out run as the op that they spell, backward too.
  row<BatchedMatmulCall>     ("matmul + softmax + matmul",              rewrite_attention);
  row<PointwiseCall>         ("mean + rsqrt + multiply",                rewrite_norm);
  row<PointwiseCall>         ("norm + scale + bias",                    join_written_norm);
  row<AttentionInputsCall>   ("linear + linear + linear",               merge_projections);
  row<PointwiseCall>         ("linear + linear + add",                  sum_linear_layers);
  row<PointwiseCall>         ("relu + scale",                           scale_before_relu);
  row<PointwiseCall>         ("linear + scale",                         scale_before_linear);
  row<PointwiseCall>         ("1x1 conv2d + bias",                      pointwise_convolution_as_linear);
  row<ConvCall>              ("conv2d of few groups",                   groups_as_one_convolution);

  // Convolutional networks. These first ones take the ops' places on the tape.
  row<PointwiseCall>         ("expand + multiply",                      multiply_samples);
  row<PointwiseCall>         ("batch_norm + epilogue",                  join_batch_norm);
  row<DropPathCall>          ("batch_norm + drop_path",                 join_batch_norm);
  row<BatchNormCall>         ("conv2d + batch_norm",                    project_norm);
  row<PointwiseCall>         ("conv2d + batch_norm + epilogue",         join_projected_norm);
  row<DropPathCall>          ("conv2d + batch_norm + drop_path",        join_projected_norm);
  row<ConvCall>              ("batch_norm + activation + depthwise",    normalize_in_depthwise);
  row<MaxPoolCall>           ("batch_norm + relu + max_pool",           normalize_in_max_pool);
  row<StatisticsCall>        ("concatenate + batch_norm",               grow_concatenation);
  row<MomentsCall>           ("conv2d + norm sums",                     sum_in_convolution);
  row<MomentsCall>           ("depthwise + norm sums",                  sums_from_depthwise);
  row<SampleScalingCall>     ("batch_norm + activation + multiply",     normalize_in_scaling);
  row<SampleSumsCall>        ("batch_norm + activation + sum",          normalize_in_sums);
  row<BackwardEpilogueCall>  ("dgrad + add + relu + norm sums",         epilogue_in_dgrad);
  row<BackwardEpilogueCall>  ("multiply + activation + norm sums",      scale_samples_through_epilogue);
  row<GlobalPoolGradientCall>("multiply + avg_pool",                    shift_samples);

  // Transformers.
  row<OverflowCheckCall>     ("linear + overflow check",                check_in_gemm);
  row<Request>               ("linear + activation",                    activate_in_gemm);
  row<Request>               ("linear + gated unit",                    gated_unit_in_gemm);
  row<Request>               ("dgrad + gated unit",                     gated_unit_gradients_in_gemm);
  row<GradientSumCall>       ("dgrad + add",                            sum_input_gradients);
  row<LinearGradientsCall>   ("narrow dgrad + wgrad",                   gradients_in_one_pass);
  row<ActivationGradientCall>("dgrad + activation + bias sums",         activation_gradient_in_gemm);
  row<HeldRowsCall>          ("linear + add + norm",                    add_in_gemm_before_row_norm);
  row<HeldRowsCall>          ("scale + add + norm",                     add_in_row_norm);
  row<CastCall>              ("norm + cast",                            narrow_in_row_norm);
  row<ScaleGradientCall>     ("norm + add + scale",                     scale_gradients_from_row_norm);

  // FP8.
  row<Fp8PrologueCall>       ("activation + fp8 cast",                  activate_in_cast);
  row<Fp8PrologueCall>       ("recomputed norm + fp8 cast",             normalize_in_cast);
  row<Fp8LastReadCall>       ("cross_entropy gradient + fp8 cast",      cast_in_cross_entropy);
  row<Fp8InputCall>          ("norm + fp8 cast",                        cast_in_row_norm);
  row<Fp8InputCall>          ("linear + activation + fp8 cast",         cast_in_gemm);
  row<Fp8GradientCall>       ("dgrad + activation + fp8 cast",          cast_in_gemm);
  row<Fp8PrologueCall>       ("gated unit + fp8 cast",                  gate_in_cast);
  row<Fp8InputCall>          ("linear + gated unit + fp8 cast",         cast_gated_unit_in_gemm);
  row<Fp8GradientsCall>      ("gated unit gradients + fp8 cast",        cast_gated_unit_gradients);
  return true;
}();
// clang-format on

}  // namespace

}  // namespace mezzo
