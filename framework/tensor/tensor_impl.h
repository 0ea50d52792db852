#pragma once

#include <any>
#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <numeric>

#include "mezzo/framework/runtime/device/overflow_flag.h"
#include "mezzo/framework/runtime/memory/allocation.h"
#include "mezzo/framework/runtime/pending_work.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {

class GraphNode;
struct Node;
struct Origin;

enum class Loan : uint8_t { kToRead, kToWrite, kShared };

// Hears of all that may change a storage in place. A model keeps its copies in step that way.
class StorageKeeper {
 public:
  virtual ~StorageKeeper() = default;
  virtual void on_write(const Tensor& part) = 0;
  // Code outside Mezzo is about to get the address.
  virtual void on_lend(const Tensor& part, Loan loan) = 0;
  // It has just got its memory.
  virtual void on_fetch() {}
  // The copy that it keeps of `part` in that type; undefined if it has none that is up to date.
  virtual Tensor copy_as(const Tensor& /*part*/, DType /*dtype*/) { return {}; }
  // What `make` gave of a frozen tensor's values in low precision; empty if it cannot keep that up to date.
  using Maker = std::function<std::vector<Tensor>(const Tensor& low)>;
  virtual std::vector<Tensor> made_once(const Tensor& /*whole*/, const Maker& /*make*/) { return {}; }
};

// A change in place. It gets the tensor to make it in, which may be a copy on the host.
using Change = std::function<void(const Tensor& target)>;

// Holds memory, or the graph's node that will fill it, or what else fill() makes it of. framework/graph defines the
// first two functions.
struct Storage final : PendingWork {
  void finish() override;
  void finish_for_another_shape();
  void fill();

  Device device;
  std::shared_ptr<Allocation> allocation;
  int64_t offset = 0;  // of its bytes in that
  std::shared_ptr<const GraphNode> pending;
  // Its values on the host, if they are up to date there. The device gets them when a kernel first needs them.
  Tensor parked;
  int64_t lazy_zeros = 0;  // likewise, of FP32
  // By Allocation::next_serial().
  uint64_t made_at = Allocation::next_serial();
  uint64_t written_at = 0;
  // For a part of another tensor: makes the change in both.
  std::function<void(const Tensor& written, const Change&)> write_through;
  // For an explicit cast that took any overflow to -inf for a mask: its input.
  Tensor narrowed_from;
  std::weak_ptr<StorageKeeper> keeper;
  Tensor recomputed;                     // see recompute.h
  std::shared_ptr<const Origin> origin;  // while it is pending; see origin.h
  // How many pending graph nodes, and entries of a backward pass, will read it.
  std::atomic<int> readers = 0;
  // Something outside the graph is likely to read it too.
  bool is_reused = false;
  // Each with the number of elements that it is of; see by_products.h.
  std::vector<std::pair<std::any, int64_t>> by_products;
  // The bytes that it must copy before they are written; see lazy_copy().
  int64_t copy_on_write = 0;
};

// Where a tensor's values came from, as far as overflows go.
struct Provenance {
  void include(StampRange ops);

  // The ops behind it, in the latest phases that have any; see overflow_flag.h.
  std::array<StampRange, 4> ranges{};
  uint64_t step_start = 0;  // the stamp of the last decision before it was made
  // A parameter lies behind it, so it is no mask.
  bool learned = false;
  // It has no right to hold inf or NaN, and no kernel has looked yet.
  bool unchecked = false;
  // It is a softmax's result, perhaps in another type.
  bool is_softmax = false;
};

// How a parameter of four axes lies in a file.
enum class FileLayout : uint8_t {
  kAsItIs,
  kFilter,     // [out, height, width, in] here, and [out, in, height, width] there
  kUndecided,  // read as it is from PyTorch's file, where its shape fits either way
};

struct TensorImpl {
  std::shared_ptr<Storage> storage;
  int64_t byte_offset = 0;
  Shape shape;
  int64_t numel = 0;
  DType dtype = DType::kFloat32;
  Provenance provenance;
  std::shared_ptr<Node> node;  // where its gradient goes; null if it needs none
  FileLayout layout = FileLayout::kAsItIs;
  std::weak_ptr<const Origin> origin;
};

// In elements, row-major.
inline Shape strides_of(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  return strides;
}

inline int64_t numel_of(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

// From 0. Throws InvalidInput, in the name of `op`, if the tensor has no such axis.
int axis_of(std::string_view op, const Tensor& x, int axis);

inline bool is_shared(const Tensor& tensor) {
  return tensor.defined() && tensor.impl().storage->allocation && tensor.impl().storage->allocation->shared;
}

inline Tensor tensor_on(std::shared_ptr<Storage> storage, int64_t byte_offset, const Shape& shape, DType dtype) {
  return Tensor(
      std::make_shared<TensorImpl>(TensorImpl{std::move(storage), byte_offset, shape, numel_of(shape), dtype}));
}

// A tensor that has neither memory nor a node yet.
Tensor make_unfilled(Shape shape, DType dtype, Device device);

// FP32 zeros that take no memory until they are used.
Tensor lazy_zeros(Shape shape, Device device);
inline bool has_memory(const Tensor& x) { return x.impl().storage->allocation != nullptr; }
// A tensor on that device whose values stay on the host until a kernel needs them.
Tensor parked_copy(const Tensor& x, Device device);
// The same values, on the host if they are parked there.
Tensor without_fetching(const Tensor& x);

// As Tensor::clone(), but never on the tape.
Tensor copy_of(const Tensor& x);
// A copy that shares the memory of x until it is written. Nobody may write x itself.
Tensor lazy_copy(const Tensor& x);

// As Tensor::to(), but never on the tape, and blind to overflows.
Tensor converted(const Tensor& x, DType dtype);
Tensor moved(const Tensor& x, Device device);
// The same between two tensors of one shape and device, unknown to a keeper.
void copy_elements(const Tensor& to, const Tensor& from);

// Runs the node that is pending on it, if one is.
void materialize(const Tensor& tensor);

void change_in_place(const Tensor& tensor, const Change& change, bool may_be_on_host = false);
inline void note_write(const Tensor& tensor) { tensor.impl().storage->written_at = Allocation::next_serial(); }
// Throws InvalidInput if the backward function that is running reads it, and it was written after that op ran.
void require_unchanged(const Tensor& tensor);

// Whether a kernel may write its result over it, because nothing else can read it.
bool is_last_handle(const Tensor& tensor);

// The address for Mezzo's own use, which lends nothing.
void* own_address(const Tensor& tensor);

}  // namespace mezzo
