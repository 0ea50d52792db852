#include "mezzo/ops/fusion/projected_norm.h"

#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/graph/sums.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/conv/conv.h"
#include "mezzo/ops/conv/sm90/streaming.h"
#include "mezzo/ops/fusion/patterns.h"
#include "mezzo/ops/fusion/rewriting.h"
#include "mezzo/ops/matmul/routes.h"

namespace mezzo {
namespace {

bool gains_by_projection(const ConvTask& task) {
  const ConvGeometry& geometry = task.geometry;
  const int64_t in = geometry.in_channels;
  const int64_t out = geometry.out_channels;
  // The small matrices' work grows with the square of the width, and must be little beside the passes that it saves.
  constexpr int64_t kPixelsPerChannel = 32;
  return (geometry.is_pointwise(1) || geometry.is_pointwise(2)) && in % kProjectionTile == 0 &&
         out % kProjectionTile == 0 && in <= kMaxProjectionIn && out <= kMaxProjectionOut && out >= 2 * in &&
         geometry.out_pixels() >= kPixelsPerChannel * in && geometry.out_pixels() * out >= execution().recompute_from &&
         can_stream(task);
}

template <class Work>
void with_projection_kernels(const Projection& projection, Work work) {
  const WorkScope scope(projection.task.device);
  if_cuda(projection.task.device, work);
}

void note_projected_gemm(const ConvTask& task, std::string why) {
  if (WorkWatcher* watcher = thread_context().watcher)
    watcher->note({task.geometry.flops(), math_of(task.dtype, false), true, std::move(why)});
}

// The inputs on the tape are x, the norm's weight and bias, the residual and the filters.
void send_back_projected(const Projection& projection, const ConvGeometry& geometry, const Tensor& mask,
                         Gradients& gradients) {
  const ConvTask& forward = projection.task;
  const int64_t in = geometry.in_channels;
  const int64_t out = geometry.out_channels;
  const auto table = [&](Shape shape) { return Tensor::empty(std::move(shape), DType::kFloat32, forward.device); };
  const Tensor& dy = gradients.of_output();
  const auto [g, partial_sums] = mask.defined()
                                     ? through_epilogue(dy, {.coefficients = forward.coefficients, .mask = mask})
                                     : WithSums{dy, summed(dy, {1, 1, out})};
  materialize(g);
  materialize(partial_sums);
  const GradientSums sums{partial_sums, forward.coefficients, 1 / static_cast<double>(geometry.out_pixels()),
                          table({out}), table({out}),         table({kTermRows, out})};
  with_projection_kernels(projection, [&](auto cuda) {
    gradients.set(4, projected_filter_gradient(cuda, projection, g, sums));
    note_projected_gemm(forward, "cuBLASLt, for the gradients of a norm and of the filters before it");
  });
  gradients.set(1, sums.of_weight);
  gradients.set(2, sums.of_bias);
  gradients.set(3, with_sums(g, {sums.of_bias.alias({1, 1, out})}));
  if (!gradients.wanted(0)) return;
  const ConvTask task{.pass = ConvPass::kInputGradient,
                      .geometry = geometry,
                      .dtype = forward.dtype,
                      .device = forward.device,
                      .weight = Tensor::empty({out + in, 1, 1, in}, forward.dtype, forward.device),
                      .dy = g,
                      .more_dy = forward.x,
                      .coefficients = table({kCoefficientRows, in})};
  with_projection_kernels(projection,
                          [&](auto cuda) { prepare_projected_input_gradient(cuda, projection, sums.terms, task); });
  send_to_input(task, gradients);
}

void record_projected_gradients(const ConvTask& forward, const ConvGeometry& geometry, const Tensor& mask,
                                const PlainNorm& plain, Gradients& gradients) {
  // Only the pixels that it read were kept.
  const Tensor x = Tensor::zeros(geometry.x_shape(), forward.dtype, forward.device);
  copy_strided(forward.x.shape(), forward.x, {strides_of(forward.x.shape())}, x, pixels_read_by(geometry));
  const Tensor g = recorded_through_mask(gradients.of_output(), {.coefficients = forward.coefficients, .mask = mask});
  const auto simpler = [&](const std::vector<Tensor>& in) {
    return plain({conv2d(in[0], in[4], {geometry.rows.stride}), in[1], in[2]});
  };
  gradients.set_as({x, plain.kept[0], plain.kept[1], {}, forward.weight}, simpler, g);
  gradients.set(3, g);
}

// As a batch norm's pass does, it takes a residual and a ReLU.
struct ProjectedNormTask {
  Tensor compute() const { return run().values; }
  std::vector<Tensor*> inputs() { return {&product, &x, &filters, &weight, &bias, &epilogue.residual}; }

  Normalized run() const {
    Normalized result;
    with_projection_kernels(projection, [&](auto cuda) {
      result = convolve_and_normalize(
          cuda, projection.task,
          {.addend = epilogue.residual, .relu = epilogue.relu, .addend_may_mask = !is_unchecked(epilogue.residual)});
      note_projected_gemm(projection.task, "Mezzo streaming, with the convolution before the norm");
    });
    return result;
  }

  Tensor on_tape() const {
    if (epilogue.residual.defined()) materialize(epilogue.residual);
    const Normalized result = epilogue.relu ? run() : Normalized{add_task(*this, product, {Laziness::kOnTape})};
    return record(name_of(Op::kBatchNorm), OverflowCheck::kWatches, result.values,
                  {x, weight, bias, epilogue.residual, filters},
                  [kept = projection, given = geometry, mask = result.mask,
                   plain = PlainNorm{{weight.detach(), bias.detach()}, {}, epsilon}](Gradients& gradients) {
                    if (gradients.start_recording())
                      return record_projected_gradients(kept.task, given, mask, plain, gradients);
                    send_back_projected(kept, given, mask, gradients);
                  });
  }

  Projection projection;
  ConvGeometry geometry{};
  Tensor product;  // not computed
  Tensor x;
  Tensor filters;
  Tensor weight;
  Tensor bias;
  float epsilon = 0;
  Epilogue epilogue;
};

Tensor with_step_in_projected_norm(const Tensor& x, const Epilogue& step) {
  std::optional<ProjectedNormTask> norm = bypass<ProjectedNormTask>(x);
  if (!norm) return {};
  const bool has_residual = norm->epilogue.residual.defined();
  const bool adds =
      step.residual.defined() && !has_residual && step.residual.dtype() == x.dtype() && step.type_of_sum == x.dtype();
  const auto label = TaskOf<ProjectedNormTask>(x).as_its_op();
  if (!has_residual && (step.relu || step.activation || step.drop.defined())) {
    // The statistics are taken again, because a stored product has rounded. The running ones have had their turn.
    return with_step_in_norm(
        submit(prepare_norm({{norm->product}, norm->weight, norm->bias, {}, {}, 0, norm->epsilon}, true)), step);
  }
  if (!adds && !step.relu) return {};
  if (adds) norm->epilogue.residual = step.residual;
  norm->epilogue.relu = step.relu;
  return norm->on_tape();
}

}  // namespace

Tensor join_projected_norm(const PointwiseCall& call) { return join_either_operand(call, with_step_in_projected_norm); }
Tensor join_projected_norm(const DropPathCall& call) {
  return with_step_in_projected_norm(call.x, {.drop = call.drop});
}

Tensor project_norm(const BatchNormCall& call) {
  const Statistics& statistics = call;
  ProjectedNormTask norm;
  norm.product = statistics.x.values;
  const TaskOf<ConvPassTask> pending(norm.product);
  const std::shared_ptr<const Origin> origin = requires_grad(norm.product) ? origin_of(norm.product) : nullptr;
  if (!pending || pending->task.pass != ConvPass::kForward || (requires_grad(norm.product) && !origin) ||
      !gains_by_projection(pending->task))
    return {};
  const ConvPassTask& conv = *pending;
  const ConvGeometry& geometry = norm.geometry = conv.task.geometry;
  norm.x = origin ? origin->inputs[0] : conv.task.x;
  norm.filters = origin ? origin->inputs[1] : conv.task.weight;
  norm.weight = statistics.weight;
  norm.bias = statistics.bias;
  norm.epsilon = statistics.epsilon;

  Projection& projection = norm.projection = {conv.task};
  ConvTask& task = projection.task;
  task.geometry = geometry.dense();
  if (!geometry.is_pointwise(1)) task.x = gather_strided(task.geometry.x_shape(), task.x, pixels_read_by(geometry));
  task.coefficients = Tensor::empty({kCoefficientRows, geometry.out_channels}, DType::kFloat32, task.device);
  projection.filtered_covariance = Tensor::empty(task.weight.shape(), DType::kFloat32, task.device);
  with_projection_kernels(projection, [&](auto cuda) {
    const Covariance covariance = measure_covariance(cuda, task.x);
    projection.means = covariance.means;
    finish_projected_statistics(cuda, projection, covariance.matrix, statistics);
  });
  return norm.on_tape();
}

}  // namespace mezzo
