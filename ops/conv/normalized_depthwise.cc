#include "mezzo/ops/conv/normalized_depthwise.h"

#include "mezzo/framework/autograd/sight.h"
#include "mezzo/framework/runtime/execution.h"
#include "mezzo/ops/batch_norm/pending_norm.h"
#include "mezzo/ops/matmul/routes.h"

namespace mezzo {
namespace {

// A result that waits to see whether a batch norm wants the sums that came with it.
class WithMoments final : public Producer {
 public:
  explicit WithMoments(WithSums result) : result_(std::move(result)) {}

  Tensor compute() const override { return result_.values; }
  std::optional<WithSums> compute_with_moments(const Tensor& result) const override {
    fulfil(result, result_.values);
    return result_;
  }

 private:
  WithSums result_;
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
                   "Mezzo's depthwise strips, with batch norm's work on both sides"});
  }
}

}  // namespace

Tensor absorb_depthwise(const Tensor& x, const Tensor& weight, const ConvGeometry& geometry) {
  const std::optional<PendingNorm> norm = suits_the_kernels(geometry, x) ? bypass(x) : std::nullopt;
  if (!norm || !norm->is_simple() || norm->is_linear()) return {};
  const NormalizedDepthwise task{geometry, norm->x, norm->coefficients, norm->epilogue.activation.value_or(Op::kRelu),
                                 weight.detach()};
  WithSums result;
  run_passes(task, 1, [&](auto cuda) { result = convolve_normalized(cuda, task); });
  return record(
      name_of(Op::kConv2d), Sight::kSpreads, defer_like(result.values, std::make_shared<WithMoments>(result)),
      {norm->x, norm->weight, norm->bias, weight}, [task, share = norm->share_of_row()](Gradients& gradients) {
        DepthwiseGradients both;
        run_passes(task, 2, [&](auto cuda) { both = send_back_normalized(cuda, task, gradients.of_output()); });
        gradients.set(3, both.of_weight);
        send_through_norm(both.g, {task.x, task.coefficients}, share, gradients);
      });
}

}  // namespace mezzo
