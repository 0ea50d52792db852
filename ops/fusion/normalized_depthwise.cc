#include "mezzo/ops/fusion/normalized_depthwise.h"

#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/graph/by_products.h"
#include "mezzo/framework/runtime/execution.h"
#include "mezzo/ops/conv/conv.h"
#include "mezzo/ops/fusion/patterns.h"
#include "mezzo/ops/fusion/rewriting.h"
#include "mezzo/ops/matmul/routes.h"

namespace mezzo {
namespace {

// Of the result and of its square, should a batch norm follow.
struct DepthwiseMoments {
  Tensor partial_sums;
};

bool suits_the_kernels(const ConvGeometry& geometry, const Tensor& x) {
  const auto& [batch, rows, columns, in, out, groups] = geometry;
  const auto fits = [&](const ConvAxis& axis) {
    return (axis.filter == 3 || axis.filter == 5) && axis.padding == axis.filter / 2 && axis.stride <= 2 &&
           axis.dilation == 1;
  };
  return x.device().is_cuda() && execution().conv_kernels != ConvKernels::kCudnn && is_half(x.dtype()) &&
         has_packed_rows(x, in) && x.numel() < int64_t{1} << 31 && in == groups && out == groups && fits(rows) &&
         fits(columns) && rows.filter == columns.filter && rows.stride == columns.stride;
}

template <class Work>
void run_passes(const NormalizedDepthwise& task, int passes, Work work) {
  const WorkScope scope(task.x.device());
  if_cuda(task.x.device(), work);
  if (WorkWatcher* watcher = thread_context().watcher) {
    watcher->note({passes * task.geometry.flops(), math_of(task.x.dtype(), false), false,
                   "Mezzo's depthwise sliding windows, with batch norm's work on both sides"});
  }
}

}  // namespace

MomentsCall::Result sums_from_depthwise(const MomentsCall& call) {
  auto* known = by_product_of<DepthwiseMoments>(call.x);
  if (known == nullptr || !known->partial_sums.defined() || known->partial_sums.size(-1) != call.x.size(-1))
    return std::nullopt;
  return WithSums{call.x, std::exchange(known->partial_sums, {})};
}

Tensor normalize_in_depthwise(const ConvCall& call) {
  const auto& [x, weight, geometry] = call;
  const auto norm = suits_the_kernels(geometry, x) ? bypass<BatchNormTask>(x) : std::nullopt;
  if (!norm || !norm->is_simple() || norm->is_linear()) return {};
  const NormalizedDepthwise task{geometry, norm->x, norm->coefficients, norm->epilogue.activation.value_or(Op::kRelu),
                                 weight.detach()};
  WithSums result;
  run_passes(task, 1, [&](auto cuda) { result = convolve_normalized(cuda, task); });
  attach(result.values, DepthwiseMoments{result.partial_sums});
  return record(
      name_of(Op::kConv2d), OverflowCheck::kSpreads, result.values, {norm->x, norm->weight, norm->bias, weight},
      [task, share = norm->share_of_row(), plain = norm->plain()](Gradients& gradients) {
        if (gradients.start_recording()) {
          const auto simpler = [&](const std::vector<Tensor>& inputs) {
            const ConvAxis& axis = task.geometry.rows;
            return conv2d(plain(inputs), inputs[3], {axis.stride, axis.padding, 1, task.geometry.groups});
          };
          return gradients.set_as({plain.kept[0], plain.kept[1], plain.kept[2], task.weight}, simpler,
                                  gradients.of_output());
        }
        DepthwiseGradients both;
        run_passes(task, 2, [&](auto cuda) { both = send_back_normalized(cuda, task, gradients.of_output()); });
        gradients.set(3, both.of_weight);
        send_through_norm(both.g, {task.x, task.coefficients}, share, gradients);
      });
}

}  // namespace mezzo
