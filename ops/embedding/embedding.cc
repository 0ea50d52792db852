#include "mezzo/ops/embedding/embedding.h"

#include <cmath>

#include "mezzo/framework/amp/precision.h"
#include "mezzo/framework/autograd/autograd.h"
#include "mezzo/framework/autograd/overflow_check.h"
#include "mezzo/framework/autograd/sparse_rows.h"
#include "mezzo/framework/graph/node.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/tensor/op_node.h"
#include "mezzo/framework/tensor/tensor_impl.h"
#include "mezzo/ops/elementwise/calls.h"
#include "mezzo/ops/elementwise/epilogue.h"
#include "mezzo/ops/embedding/kernels.h"

namespace mezzo {
namespace {

Tensor summed_by_id(const Shape& shape, const Tensor& ids, const Tensor& dy) {
  Tensor totals = Tensor::zeros(shape, DType::kFloat32, ids.device());
  dispatch(ids.device(), [&](auto backend) { add_by_id(backend, ids, dy, totals); });
  return totals;
}

// Of a large vocabulary, a batch names few rows. The zeros of the others are then neither written nor read.
Tensor gradient_of_table(const Shape& shape, const Tensor& ids, const Tensor& dy) {
  const Device device = ids.device();
  if (!execution().fuse || shape[0] < 2 * ids.numel() || !has_packed_rows(dy, shape[1]) ||
      numel_of(shape) < execution().recompute_from / 4 || numel_of(shape) >= int64_t{1} << 31)
    return summed_by_id(shape, ids, dy);
  const Tensor places = Tensor::empty({shape[0]}, DType::kInt32, device);
  const Tensor new_ids = empty_like(ids);
  dispatch(device, [&](auto backend) { place_rows(backend, ids, places, new_ids); });
  const SparseRows sparse{summed_by_id({ids.numel(), shape[1]}, new_ids, dy), places};
  return add_node(make_node(sparse, shape, DType::kFloat32, device));
}

}  // namespace

Tensor embedding(const Tensor& ids, const Tensor& table) {
  if (ids.dtype() == DType::kInt64) return embedding(narrowed_ids(ids), table);
  if (is_graph_read()) return as_node({"embedding", {ids, table}}, [&] { return embedding(ids, table); });
  const OpTypes types = types_for(Op::kEmbedding, {table});
  const Device device = table.device();
  require(table.rank() == 2, "embedding: the table must be [count, width], not {}", table.shape());
  require(ids.dtype() == DType::kInt32 && ids.device() == device,
          "embedding: the ids must be int32 or int64 on {}, not {} on {}", device.name(), name_of(ids.dtype()),
          ids.device().name());
  Shape shape = ids.shape();
  shape.push_back(table.size(1));
  if (ids.numel() == 0 || table.numel() == 0)
    return record_constant(name_of(Op::kEmbedding), shape, types.output, {table}, NAN);
  const Tensor out = Tensor::empty(shape, types.output, device);
  // The copy gives the same rows, and spares a frozen table its master.
  const auto keeper = table.impl().storage->keeper.lock();
  const Tensor copy =
      keeper && table.impl().storage->parked.defined() ? keeper->copy_as(table, types.output) : Tensor();
  dispatch(device, [&](auto backend) { look_up(backend, ids, copy.defined() ? copy : table, out); });
  return record(name_of(Op::kEmbedding), OverflowCheck::kMakes, out, {table},
                [ids, whole = table.shape()](Gradients& gradients) {
                  gradients.set(0, gradient_of_table(whole, ids, gradients.of_output()));
                });
}

}  // namespace mezzo
