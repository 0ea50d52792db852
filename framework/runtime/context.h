#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "mezzo/framework/runtime/execution.h"

namespace mezzo {

class Fp8Watcher;
class GraphReader;
class ModelState;
class ModelWatcher;
class Observer;
class PendingWork;
class WorkWatcher;
struct CudaContext;
struct Draws;
struct LayerSites;
struct PrecisionPolicy;
struct Site;
struct StepNotes;
struct UseLog;

// Whom the kernels that are being queued work for.
struct WorkLabel {
  std::string layer;
  std::string op;
  bool backward = false;
  bool settled = false;      // the ops that run now are part of `op`
  std::string_view pattern;  // the row of ops/fusion that chose the kernel, if one did
  // Of a backward function: when its op ran, by Allocation::next_serial(). What it reads must be as it was then.
  uint64_t recorded_at = 0;
};

// All that an op takes from its surroundings. Each thread has one, and a scope changes a field with Scoped.
class Context {
 public:
  // This thread's one T, for the caches of the layers above. They end with the thread, the newest first.
  template <class T>
  T& kept() {
    static const size_t index = new_kind();
    if (index >= kept_.size() || kept_[index] == nullptr) keep(index, std::make_shared<T>());
    return *static_cast<T*>(kept_[index]);
  }

  WorkLabel work;
  ModelState* model = nullptr;   // of the module that is running
  const Draws* draws = nullptr;  // likewise
  ExecutionOptions execution;

  const PrecisionPolicy* policy = nullptr;
  LayerSites* sites = nullptr;
  Site* site = nullptr;  // of the latest op that asked for its types
  std::string_view op_of_site;
  bool casts_for_op = false;  // from types_for() until that op has its result
  bool everything_in_fp32 = false;

  bool draws_zeros = false;  // for a model whose first weights nobody will read

  int64_t most_elements = int64_t{1} << 48;  // of a tensor
  bool recording = true;
  bool may_recompute = true;
  bool recomputing = false;  // so `draws` are those of the first run
  Observer* observer = nullptr;
  ModelWatcher* model_watcher = nullptr;
  Fp8Watcher* fp8_watcher = nullptr;
  GraphReader* graph_reader = nullptr;
  std::vector<std::weak_ptr<PendingWork>> pending;

  // Rises with each op, so that an overflow can be dated; see overflow_flag.h.
  uint64_t stamp = 1;
  uint64_t stamp_of_last_step = 0;

  bool in_kernel = false;  // between dispatch() or run_kernels() and its return
  bool in_own_kernel = false;
  WorkWatcher* watcher = nullptr;
  CudaContext* gpu = nullptr;  // the one last activated

  StepNotes* step = nullptr;  // of the CapturedStep that is running its function
  bool capturing = false;
  UseLog* use_log = nullptr;  // the innermost

 private:
  friend Context& thread_context();

  static size_t new_kind();
  void keep(size_t index, std::shared_ptr<void> object);
  void empty();

  std::vector<void*> kept_;
  std::vector<std::pair<size_t, std::shared_ptr<void>>> owned_;
};

Context& thread_context();

}  // namespace mezzo
