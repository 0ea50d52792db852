#pragma once

#include "mezzo/framework/amp/fp8_sites.h"
#include "mezzo/framework/module/module.h"
#include "mezzo/framework/runtime/capture/revision.h"
#include "mezzo/framework/runtime/context.h"
#include "mezzo/framework/tensor/draws.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {

// One parameter or buffer.
struct Slot {
  // Its part of a tensor that is laid out like the flat one that holds it.
  Tensor part_of(const Tensor& flat) const { return flat.view(tensor.shape(), offset); }

  std::string name;
  Tensor tensor;
  int64_t offset = 0;
  // Code outside Mezzo may write it at any time, so its copies are not to be trusted.
  bool lent = false;
};

// All that a model is, after to(): its slots, its sites, and the revision of both. Slots are parts of a few flat
// tensors, so that one kernel can scan or update all of them; the padding between them is zero and stays zero.
class ModelState final : public StorageKeeper {
 public:
  // Slots start on multiples of this: 128 bytes of halves, as cuDNN's and cuBLAS's fastest kernels like whole lines.
  static constexpr int64_t kBlock = 64;

  // Copies the tensors in, and points every handle to them at its slot.
  static std::shared_ptr<ModelState> make(const Module& model, Device device, DType low_type);

  Device device() const { return masters.device(); }
  // Random ops go on as in that step, counted from 0.
  void seek_draws(int64_t step, int64_t micro_batch = 0) const;
  void set_seed(uint64_t seed);

  // From a step's first forward pass to its decision, a change to a buffer is staged.
  void open_step();
  void close_step();
  // Drops what an unfinished step has staged and added up.
  void undo_step();
  void clear_gradients() const;
  // After the flat tensors were written directly.
  void refresh_copies() const;

  bool has_fp16() const;
  // Null if there is no such layer.
  LayerSites* sites_of(std::string_view layer) const;
  bool owns(const Site& site) const;
  // With no precision, this takes a promotion back.
  void promote(Site& site, std::optional<Precision> precision, int64_t step = 0) const;

  void on_write(const Tensor& part) override;
  void on_lend(const Tensor& part) override;
  Tensor copy_as(const Tensor& part, DType dtype) const override;

  std::vector<Slot> parameters;
  Tensor masters;
  Tensor low_copies;  // undefined when the model runs in FP32
  Tensor gradients;   // FP32, still multiplied by the loss scale
  Tensor reached;     // for each parameter, above 0 if this step has sent it a gradient
  // Code outside Mezzo has written them or has their address, so they must be up to date, and may hold anything.
  bool gradients_are_lent = false;

  std::vector<Slot> buffers;
  Tensor staged;     // what the buffers hold now
  Tensor committed;  // what a skipped step takes them back to

  std::vector<std::shared_ptr<LayerSites>> layers;  // the outermost first
  std::shared_ptr<Fp8Scales> fp8;
  std::shared_ptr<Revision> revision;
  Draws draws;
  bool step_is_open = false;
  bool awaits_decision = false;  // backward has run, and step() has not
  bool abandoned = false;        // the model has moved to another state

 private:
  bool is_in_step() const;
};

// The state of a whole model. Throws InvalidInput, in the name of `user`, for a layer or before to().
ModelState& whole_state_of(const Module& model, std::string_view user);

// Within its scope, ops outside any module, such as the loss, are sites of the outermost one and follow its overrides.
class [[nodiscard]] LossScope {
 public:
  explicit LossScope(const Module& model);

 private:
  PrecisionPolicy policy_;
  Scoped<const PrecisionPolicy*> scoped_policy_;
  Scoped<LayerSites*> sites_;
  Scoped<Site*> site_{thread_context().site, nullptr};
};

}  // namespace mezzo
