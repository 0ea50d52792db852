// A convolution whose patches tile the image is a matmul of those patches.

#include "mezzo/framework/kernels/strided.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/conv/candidates.h"
#include "mezzo/ops/matmul/routes.h"

namespace mezzo {
namespace {

WithSums run_as_matmul(const ConvTask& task) {
  const auto& [batch, rows, columns, in, out, groups] = task.geometry;
  const LinearShape shape{task.geometry.out_pixels(), task.geometry.patch_size(), out, task.tf32};
  const Shape patches{batch * rows.out_length(), columns.out_length(), rows.filter, columns.filter * in};
  const Layout in_image{{rows.filter * columns.length * in, columns.filter * in, columns.length * in, 1}};
  const bool moves = rows.filter > 1;
  const auto patches_of_x = [&] { return moves ? gather_strided(patches, task.x, in_image) : task.x; };
  const Tensor result = task.new_result().values;
  if (task.pass == ConvPass::kForward) {
    multiply_with_library(Cuda{}, shape.forward(), patches_of_x(), task.weight, result);
  } else if (task.pass == ConvPass::kWeightGradient) {
    multiply_with_library(Cuda{}, shape.weight_gradient(), task.dy, patches_of_x(), result);
  } else {
    const Tensor product = moves ? empty_like(result) : result;
    multiply_with_library(Cuda{}, shape.input_gradient(), task.dy, task.weight, product);
    if (moves) copy_strided(patches, product, {strides_of(patches)}, result, in_image);
  }
  return {result};
}

}  // namespace

ConvCandidates patch_candidates(Cuda, const ConvTask& task) {
  const auto tiles = [](const ConvAxis& axis) {
    return axis.filter == axis.stride && axis.padding == 0 && axis.reach() == axis.filter &&
           axis.length % axis.filter == 0;
  };
  const ConvGeometry& geometry = task.geometry;
  if (task.with_sums || geometry.groups > 1 || !tiles(geometry.rows) || !tiles(geometry.columns)) return {};
  return {{"cuBLASLt", run_as_matmul}};
}

}  // namespace mezzo
