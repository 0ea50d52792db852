#include "mezzo/framework/distributed/world.h"

#define OMPI_SKIP_MPICXX
#include <dlfcn.h>
#include <mpi.h>

#include <chrono>
#include <climits>
#include <numeric>
#include <thread>

#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/util/shared_library.h"

namespace mezzo {
namespace {

const SharedLibrary& mpi_library() {
  static const SharedLibrary mpi = [] {
    dlopen("libmpi.so.40", RTLD_LAZY | RTLD_GLOBAL);  // its plugins look for its symbols everywhere
    return SharedLibrary("libmpi.so.40", "Open MPI");
  }();
  return mpi;
}

// Open MPI's constants are the addresses of its objects.
#undef OMPI_PREDEFINED_GLOBAL
#define OMPI_PREDEFINED_GLOBAL(type, global) (mpi_library().find<std::remove_pointer_t<type>>(#global))
#define MPI(function, ...) check(MEZZO_IMPORT(mpi_library(), function)(__VA_ARGS__), #function)

}  // namespace

World::World(const GroupOptions& group_options) : options(group_options) {
  int flag = 0;
  MPI(MPI_Finalized, &flag);
  require(flag == 0, "MPI cannot start twice in one process; keep a copy of the first Group");
  MPI(MPI_Initialized, &flag);
  started_mpi_ = flag == 0;
  if (started_mpi_) MPI(MPI_Init_thread, nullptr, nullptr, MPI_THREAD_SERIALIZED, &flag);
  // A communicator of our own keeps our messages, and our way with errors, apart from a host's.
  MPI(MPI_Comm_dup, MPI_COMM_WORLD, &ranks_);
  MPI(MPI_Comm_set_errhandler, ranks_, MPI_ERRORS_RETURN);
  MPI(MPI_Comm_rank, ranks_, &shard.rank);
  MPI(MPI_Comm_size, ranks_, &shard.ranks);
  MPI_Comm machine = nullptr;
  MPI(MPI_Comm_split_type, ranks_, MPI_COMM_TYPE_SHARED, shard.rank, MPI_INFO_NULL, &machine);
  MPI(MPI_Comm_rank, machine, &local_rank);
  MPI(MPI_Comm_free, &machine);
}

// A rank that ends without MPI_Finalize makes the launcher stop the others.
World::~World() {
  try {
    if (!broken && std::uncaught_exceptions() == 0 && started_mpi_) {
      gather("");
      check(MEZZO_IMPORT(mpi_library(), MPI_Finalize)(), "MPI_Finalize");
    }
  } catch (const std::exception&) {
    broken = true;
  }
  // MPI cannot cancel a collective, and may still write to its memory.
  static auto* const abandoned = new (std::nothrow) std::vector<std::shared_ptr<void>>;
  if (abandoned != nullptr) abandoned->insert(abandoned->end(), in_use_.begin(), in_use_.end());
}

void World::check(int status, const char* function) {
  if (status == MPI_SUCCESS) return;
  broken = true;
  std::string text(MPI_MAX_ERROR_STRING, ' ');
  int length = 0;
  MEZZO_IMPORT(mpi_library(), MPI_Error_string)(status, text.data(), &length);
  fail<MachineError>("{} failed: {}. Another rank may have died", function, text.substr(0, length));
}

void World::fail_for_silence() {
  broken = true;
  fail<MachineError>("another rank has died or hangs: this one waited {:g} s for it", options.timeout_seconds);
}

void World::start(std::shared_ptr<void> owner, const std::function<void(MPI_Request*)>& collective) {
  if (broken) fail_for_silence();
  in_use_.push_back(std::move(owner));
  collective(&requests_.emplace_back());
}

// Collectives move only while MPI is called.
bool World::are_done() {
  int done = 0;
  MPI(MPI_Testall, static_cast<int>(requests_.size()), requests_.data(), &done, MPI_STATUSES_IGNORE);
  return done != 0;
}

void World::finish() {
  if (broken) fail_for_silence();
  const auto began = std::chrono::steady_clock::now();
  while (!are_done()) {
    const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - began;
    if (waited.count() > options.timeout_seconds) fail_for_silence();
    waited.count() < 0.1 ? std::this_thread::yield() : std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  requests_.clear();
  in_use_.clear();
}

std::vector<std::string> World::gather(const std::string& own) {
  struct Exchange {
    std::vector<int> sizes;
    std::vector<int> starts;
    std::string all;
  };
  const auto exchange =
      std::make_shared<Exchange>(Exchange{std::vector<int>(shard.ranks), std::vector<int>(shard.ranks)});
  exchange->sizes[shard.rank] = static_cast<int>(own.size());
  start(exchange, [&](MPI_Request* request) {
    MPI(MPI_Iallgather, MPI_IN_PLACE, 0, MPI_INT, exchange->sizes.data(), 1, MPI_INT, ranks_, request);
  });
  finish();
  std::exclusive_scan(exchange->sizes.begin(), exchange->sizes.end(), exchange->starts.begin(), 0);
  exchange->all.resize(exchange->starts.back() + exchange->sizes.back());
  exchange->all.replace(exchange->starts[shard.rank], own.size(), own);
  start(exchange, [&](MPI_Request* request) {
    MPI(MPI_Iallgatherv, MPI_IN_PLACE, 0, MPI_BYTE, exchange->all.data(), exchange->sizes.data(),
        exchange->starts.data(), MPI_BYTE, ranks_, request);
  });
  finish();
  std::vector<std::string> texts(shard.ranks);
  for (int rank = 0; rank < shard.ranks; ++rank)
    texts[rank] = exchange->all.substr(exchange->starts[rank], exchange->sizes[rank]);
  return texts;
}

void World::broadcast(const Tensor& tensor) {
  const Tensor host = tensor.to(Device::cpu());
  start_broadcast(host, 0);
  finish();
  tensor.copy_from(host);
}

void World::start_broadcast(const Tensor& tensor, int root) {
  for (int64_t done = 0; done < tensor.bytes(); done += INT_MAX) {
    start(std::make_shared<Tensor>(tensor), [&](MPI_Request* request) {
      MPI(MPI_Ibcast, tensor.data<char>() + done, static_cast<int>(std::min<int64_t>(tensor.bytes() - done, INT_MAX)),
          MPI_BYTE, root, ranks_, request);
    });
  }
}

void World::start_sum(const Tensor& values) {
  for (int64_t done = 0; done < values.numel(); done += INT_MAX) {
    start(std::make_shared<Tensor>(values), [&](MPI_Request* request) {
      MPI(MPI_Iallreduce, MPI_IN_PLACE, values.data<float>() + done,
          static_cast<int>(std::min<int64_t>(values.numel() - done, INT_MAX)), MPI_FLOAT, MPI_SUM, ranks_, request);
    });
  }
  are_done();
}

}  // namespace mezzo
