// Loads a program's generated kernel, and fits its grid to the shapes.

#include <bit>
#include <unordered_map>

#include "mezzo/framework/graph/codegen.h"
#include "mezzo/framework/graph/schedule.h"
#include "mezzo/framework/runtime/capture/recording_lock.h"
#include "mezzo/framework/runtime/device/context_cuda.h"
#include "mezzo/framework/runtime/util/files.h"
#include "mezzo/framework/runtime/util/require.h"

namespace mezzo {
namespace {

struct LoadedKernel {
  cudaKernel_t handle = nullptr;  // null if it could not be compiled
  int blocks_per_sm = 1;
};

// By their source, for each GPU. They stay loaded, since a recorded graph may hold them.
using LoadedKernels = std::unordered_map<std::string, LoadedKernel>;
struct KnownKernels : std::unordered_map<int, LoadedKernels> {};

LoadedKernel load_kernel(const std::string& source, int capability) {
  std::string cubin;
  try {
    cubin = compile_cuda(Cuda{}, source, capability, PlanCache(cache_folder("kernels")));
  } catch (const MachineError& error) {
    note_kernel_choice({kWithoutCompiler, "one kernel for each op", error.what()});
    return {};
  }
  cudaLibrary_t library = nullptr;
  LoadedKernel kernel;
  check_cuda(cudaLibraryLoadData(&library, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0), "loading a kernel");
  check_cuda(cudaLibraryGetKernel(&kernel.handle, library, kGeneratedName), "loading a kernel");
  kernel.blocks_per_sm = blocks_per_sm_of(kernel.handle, kBlockThreads, 0);
  return kernel;
}

LoadedKernel kernel_for(const std::string& source) {
  LoadedKernels& of_thread = thread_context().kept<KnownKernels>()[cuda_context().index];
  if (const auto found = of_thread.find(source); found != of_thread.end()) return found->second;
  const auto lock = recording_lock();
  static KnownKernels& of_process = *new KnownKernels;
  LoadedKernels& loaded = of_process[cuda_context().index];
  if (!loaded.contains(source)) loaded[source] = load_kernel(source, real_capability(cuda_context().index));
  return of_thread[source] = loaded[source];
}

// With sums, the blocks fill the GPU once, and each thread has some rows to add up.
std::pair<KernelSchedule, dim3> schedule_of(const Program& program, int depth, int64_t resident_blocks) {
  constexpr int64_t kWarp = 32;
  constexpr int64_t kLeastRounds = 4;
  const auto schedule = [&](int64_t parts, int64_t lanes) {
    return KernelSchedule{static_cast<int>(program.groups), static_cast<int>(program.rows()),
                          static_cast<int>(program.width), static_cast<int>(parts), static_cast<int>(lanes)};
  };
  if (program.terms.empty()) {
    // Blocks stay so many that the last wave of them is a small share.
    const int64_t rows_of_packs = ceil_div(program.count, kBlockThreads * program.pack);
    const int64_t parts = std::clamp<int64_t>(rows_of_packs / resident_blocks / depth / 3, 1, kLeastRounds) *
                          (rows_of_packs > resident_blocks ? depth : 1);
    return {schedule(parts, 1), ceil_div(rows_of_packs, parts)};
  }
  if (program.width == 1) {
    const int64_t packs = program.rows() / program.pack;
    const int64_t lanes = std::min<int64_t>(std::bit_ceil<uint64_t>(packs), kWarp);
    const int64_t parts = std::clamp<int64_t>(resident_blocks * kBlockThreads / lanes / program.groups, 1,
                                              ceil_div(packs, lanes * kLeastRounds * depth));
    return {schedule(parts, lanes), ceil_div(program.groups * parts, kBlockThreads / lanes)};
  }
  // Strips are about equally wide, so that few threads idle, and end on whole sectors of memory.
  const int64_t packs = program.width / program.pack;
  const int64_t lanes = packs <= kWarp ? packs : round_up(ceil_div(packs, ceil_div(packs, kWarp)), 2);
  const int64_t strips = program.groups * ceil_div(packs, lanes);
  const int64_t parts =
      std::clamp<int64_t>(resident_blocks / strips, 1, ceil_div(program.rows(), kBlockThreads / lanes * kLeastRounds));
  return {schedule(parts, lanes), dim3(strips, parts)};
}

}  // namespace

std::optional<Tensor> run_program(Cuda, const Program& program) {
  GeneratedKernel generated = generate_cuda(program);
  const bool is_planned = cuda_context().is_planned;
  const LoadedKernel kernel = is_planned ? LoadedKernel{.blocks_per_sm = 4} : kernel_for(generated.source);
  if (kernel.handle == nullptr && !is_planned) return std::nullopt;
  auto [schedule, blocks] =
      schedule_of(program, generated.depth, int64_t{kernel.blocks_per_sm} * cuda_context().sm_count);
  Tensor sums;
  if (!program.terms.empty()) {
    sums = Tensor::empty({program.groups, schedule.parts, std::ssize(program.terms), program.width}, DType::kFloat32,
                         program.device);
    schedule.sums = sums.data<float>();
  }
  if (is_planned) {
    plan_launch(
        {.maker = "generated", .blocks = int64_t{blocks.x} * blocks.y, .source = generated.source, .ops = program.ops});
    return sums;
  }
  std::vector<void*> arguments = {&schedule};
  for (GeneratedKernel::Argument& argument : generated.arguments) arguments.push_back(argument.data());
  launch_kernel(kernel.handle, {blocks}, arguments.data(), true);
  return sums;
}

}  // namespace mezzo
