#pragma once

#include <memory>
#include <string>
#include <vector>

#include "mezzo/framework/amp/fp8_sites.h"
#include "mezzo/framework/amp/layer_sites.h"
#include "mezzo/framework/module/module.h"
#include "mezzo/framework/runtime/capture/revision.h"
#include "mezzo/framework/runtime/context.h"
#include "mezzo/framework/tensor/draws.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {

// One parameter or buffer.
struct Slot {
  bool is_in_row() const { return offset >= 0; }
  // Its part of a tensor that is laid out like the flat one that holds it.
  Tensor part_of(const Tensor& flat) const { return flat.alias(tensor.shape(), offset); }

  std::string name;
  Tensor tensor;
  int64_t offset = -1;
  // Code outside Mezzo may write it at any time, so its copies are not to be trusted.
  bool lent = false;

  // The rest is for a parameter.
  Tensor low;                // undefined until an op asks for it, or it joins the row
  std::vector<Tensor> made;  // its FP8 copy, while it is frozen
  int times_made = 0;
  Tensor total;
  int optimizers = 0;
  bool is_averaged = false;
  bool is_idle = true;  // frozen, when the row was last arranged
  int times_left = 0;
  bool is_written_in_steps = false;
};

// All that a model is, after to(): its slots, its sites, and the revision of both.
//
// The parameters that train lie in a *row*: each is a part of a few flat tensors, so that one kernel can scan or update
// all of them. The padding between them is zero and stays zero. Any other parameter has its master on the host, and on
// the device only what ops have read. The buffers make a row too.
class ModelState final : public std::enable_shared_from_this<ModelState> {
 public:
  // Slots start on multiples of this: 128 bytes of halves, as cuDNN's and cuBLAS's fastest kernels like whole lines.
  static constexpr int64_t kBlock = 64;

  // Copies the tensors in, and points every handle to them at its slot.
  static std::shared_ptr<ModelState> make(const Module& model, Device device, DType low_type,
                                          std::shared_ptr<Revision> revision);

  Device device() const { return staged.device(); }
  // Brings the row up to date with what is frozen and what has an optimizer.
  void arrange();
  void set_seed(uint64_t seed);

  // From a step's first forward pass to its decision, a change to a buffer is staged.
  void open_step();
  void close_step();
  // Whether backward has yet to run from an output that somebody holds.
  bool has_live_output() const;
  // Drops what an unfinished step has staged and added up.
  void undo_step();
  // After the flat tensors were written directly.
  void refresh_copies() const;

  bool has_fp16() const;
  // Null if there is no such layer.
  LayerSites* sites_of(std::string_view layer) const;
  bool owns(const Site& site) const;
  // With no precision, this takes a promotion back.
  void promote(Site& site, std::optional<Precision> precision, int64_t step = 0) const;
  std::vector<Promotion> promotions() const;

  // What messages call it: the user's name, or else its class.
  std::string name;
  std::string class_name;
  DType low_type = DType::kFloat32;

  std::vector<Slot> parameters;
  int64_t arrangement = 0;  // rises when the row changes
  bool is_pinned = false;   // code outside Mezzo has an address in the row, which therefore holds all and never moves
  Tensor masters;
  Tensor low_copies;  // undefined when the model runs in FP32
  Tensor gradients;   // FP32, each multiplied by its leaf's scale; with no memory until something is added
  Tensor reached;     // for each parameter, above 0 if this step has sent it a gradient
  // Code outside Mezzo has written them or has their address, so they must be up to date, and may hold anything.
  bool gradients_are_lent = false;
  // A step may have been recorded that takes them to be zeros.
  bool steps_without_totals = false;

  std::vector<Slot> buffers;
  Tensor staged;     // what the buffers hold now
  Tensor committed;  // what a skipped step takes them back to

  std::vector<std::shared_ptr<LayerSites>> layers;  // the outermost first
  std::shared_ptr<Fp8Scales> fp8;
  std::shared_ptr<Revision> revision;
  Draws draws;

  bool step_is_open = false;
  uint64_t last_run = 0;  // the stamp
  std::vector<std::weak_ptr<Node>> outputs;
  // Another model's step has found the buffers sound, and left them staged for the step that a live output is for.
  bool is_carried = false;
  int undecided = 0;       // optimizers whose backward has run, and whose step() has not
  bool abandoned = false;  // the model has moved to another state

 private:
  class ParameterKeeper;
  class BufferKeeper;
  class GradientKeeper;

  bool belongs_in_row(const Slot& slot) const;
  void keep(const Tensor& tensor, std::shared_ptr<StorageKeeper> keeper);

  std::vector<std::shared_ptr<StorageKeeper>> keepers_;
};

// Takes the place of this thread's list of open models.
class ModelWatcher {
 public:
  virtual ~ModelWatcher() = default;
  // Before a model runs, and after.
  virtual void on_model(const std::shared_ptr<ModelState>& model) = 0;
  virtual void on_output(const Tensor& output) = 0;
};

// Those that have run on this thread, and that no step has decided on since, in the order of their first runs.
std::vector<std::shared_ptr<ModelState>> open_models();

// The state of a whole model. Throws InvalidInput, in the name of `user`, for a layer or before to().
ModelState& whole_state_of(const Module& model, std::string_view user);

// Within its scope, ops outside any module, such as the loss, are sites of the outermost one and follow its overrides.
class [[nodiscard]] LossScope {
 public:
  explicit LossScope(const ModelState* model);
  explicit LossScope(const Module& model) : LossScope(model.store().get()) {}

 private:
  PrecisionPolicy policy_;
  Scoped<const PrecisionPolicy*> scoped_policy_;
  Scoped<LayerSites*> sites_;
  Scoped<Site*> site_{thread_context().site, nullptr};
};

}  // namespace mezzo
