#include <nccl.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "mezzo/framework/distributed/averager.h"
#include "mezzo/framework/runtime/device/context_cuda.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/util/scoped.h"
#include "mezzo/framework/runtime/util/shared_library.h"

namespace mezzo {
namespace {

const SharedLibrary& library() {
  static const SharedLibrary nccl("libnccl.so.2", "NCCL 2");
  return nccl;
}

#define NCCL(function) MEZZO_IMPORT(library(), function)

void check_nccl(ncclResult_t status) {
  if (status == ncclSuccess) return;
  fail<MachineError>("NCCL failed: {}. {}", NCCL(ncclGetErrorString)(status), NCCL(ncclGetLastError)(nullptr));
}

// A kernel of NCCL's waits for a lost rank for ever, and the host with it. So the device counts a beat before and after
// each, and a thread stops them all if the count stays odd for too long.
class Watchdog {
 public:
  Watchdog(ncclComm_t communicator, double timeout_seconds) {
    *beats() = 0;
    thread_ = std::jthread(
        [=, this, stop_all = NCCL(ncclCommAbort), index = cuda_context().index](const std::stop_token& ending) {
          if (!watch(ending, std::chrono::duration<double>(timeout_seconds))) return;
          has_fired_ = true;
          cudaSetDevice(index);
          stop_all(communicator);
        });
  }

  int64_t* beats() const { return static_cast<int64_t*>(memory_.get()); }
  bool has_fired() const { return has_fired_; }

 private:
  bool watch(const std::stop_token& ending, std::chrono::duration<double> timeout) const {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    int64_t seen = 0;
    for (auto since = std::chrono::steady_clock::now(); !ending.stop_requested();) {
      std::condition_variable_any().wait_for(lock, ending, std::chrono::milliseconds(100), [] { return false; });
      const int64_t count = *static_cast<volatile int64_t*>(beats());
      const auto now = std::chrono::steady_clock::now();
      if (std::exchange(seen, count) != count || count % 2 == 0) since = now;
      if (now - since > timeout) return true;
    }
    return false;
  }

  std::shared_ptr<void> memory_ = pinned_memory(Cuda{}, sizeof(int64_t));
  std::atomic<bool> has_fired_ = false;
  std::jthread thread_;
};

// Never destroyed: that would wait for every graph that has recorded it, and for the other ranks.
ncclComm_t connect(World& world) {
  ncclUniqueId id{};
  if (world.shard.rank == 0) check_nccl(NCCL(ncclGetUniqueId)(&id));
  world.broadcast(Tensor::wrap(&id, {sizeof id}, DType::kUInt8));
  ncclComm_t communicator = nullptr;
  check_nccl(NCCL(ncclCommInitRank)(&communicator, world.shard.ranks, id, world.shard.rank));
  return communicator;
}

class NcclAverager final : public Averager {
 public:
  explicit NcclAverager(std::shared_ptr<World> world)
      : world_(std::move(world)),
        communicator_(connect(*world_)),
        watchdog_(communicator_, world_->options.timeout_seconds) {}

  // ncclAvg scales each rank's floats before it adds them.
  void start(const Tensor& values) override {
    run([&] {
      return NCCL(ncclAllReduce)(values.data(), values.data(), values.numel(), ncclFloat, ncclAvg, communicator_,
                                 stream_.get());
    });
  }

  // NCCL has no all-gather for unequal parts, and runs a group of broadcasts as one.
  void start_gather(const std::vector<Tensor>& parts) override {
    run([&] {
      check_nccl(NCCL(ncclGroupStart)());
      for (int rank = 0; const Tensor& part : parts)
        check_nccl(NCCL(ncclBroadcast)(part.data(), part.data(), part.numel(), ncclFloat, rank++, communicator_,
                                       stream_.get()));
      return NCCL(ncclGroupEnd)();
    });
  }

  void finish() override {
    if (std::exchange(is_busy_, false)) wait_for(cuda_context().stream, record_event(stream_.get()));
  }

  void check() const override {
    if (watchdog_.has_fired()) world_->fail_for_silence();
  }

 private:
  void run(const std::function<ncclResult_t()>& collective) {
    check();
    CudaContext& context = cuda_context();
    wait_for(stream_.get(), record_event(context.stream));
    is_busy_ = true;
    const Scoped on_own_stream(context.stream, stream_.get());
    count_beat(Cuda{}, watchdog_.beats());
    const ncclResult_t status = collective();
    check();
    check_nccl(status);
    count_beat(Cuda{}, watchdog_.beats());
  }

  std::shared_ptr<World> world_;
  ncclComm_t communicator_;
  Watchdog watchdog_;
  // Ahead of backward, or a bucket would wait for the GPU to drain.
  Stream stream_ = create_stream(-2);
  bool is_busy_ = false;
};

}  // namespace

std::unique_ptr<Averager> make_averager(Cuda, std::shared_ptr<World> world) {
  return std::make_unique<NcclAverager>(std::move(world));
}

}  // namespace mezzo
