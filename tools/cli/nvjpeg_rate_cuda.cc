#include <nvjpeg.h>

#include <array>
#include <future>
#include <list>

#include "mezzo/framework/runtime/context_cuda.h"
#include "mezzo/framework/runtime/files.h"
#include "mezzo/framework/runtime/require.h"
#include "mezzo/framework/runtime/shared_library.h"
#include "mezzo/tools/cli/console.h"
#include "mezzo/tools/cli/nvjpeg_rate.h"

namespace mezzo {
namespace {

const SharedLibrary& nvjpeg() {
  static const SharedLibrary library("libnvjpeg.so.13", "nvJPEG 13");
  return library;
}

void check(nvjpegStatus_t status, const char* function) {
  require<MachineError>(status == NVJPEG_STATUS_SUCCESS, "{} returned status {}", function, static_cast<int>(status));
}

#define NVJPEG_CALL(function, ...) check(MEZZO_IMPORT(nvjpeg(), function)(__VA_ARGS__), #function)

void destroy_handle(nvjpegHandle_t handle) { MEZZO_IMPORT(nvjpeg(), nvjpegDestroy)(handle); }
void destroy_state(nvjpegJpegState_t state) { MEZZO_IMPORT(nvjpeg(), nvjpegJpegStateDestroy)(state); }

using Bytes = std::vector<unsigned char>;

// Decodes one batch to RGB in GPU memory, as often as it is asked to.
class BatchDecoder {
 public:
  BatchDecoder(nvjpegBackend_t backend, const std::vector<Bytes>& files, Device device) : device_(device) {
    nvjpegHandle_t handle = nullptr;
    NVJPEG_CALL(nvjpegCreateEx, backend, nullptr, nullptr, 0, &handle);
    handle_.reset(handle);
    nvjpegJpegState_t state = nullptr;
    NVJPEG_CALL(nvjpegJpegStateCreate, handle, &state);
    state_.reset(state);
    NVJPEG_CALL(nvjpegDecodeBatchedInitialize, handle, state, static_cast<int>(files.size()), 1, NVJPEG_OUTPUT_RGBI);
    for (const Bytes& file : files) add(file);
  }

  void decode() {
    activate(Cuda{}, device_.index());
    NVJPEG_CALL(nvjpegDecodeBatched, handle_.get(), state_.get(), starts_.data(), lengths_.data(), outputs_.data(),
                cuda_context().stream);
    wait_until_idle(Cuda{});
  }

 private:
  void add(const Bytes& file) {
    int components = 0;
    nvjpegChromaSubsampling_t subsampling{};
    std::array<int, NVJPEG_MAX_COMPONENT> widths{};
    std::array<int, NVJPEG_MAX_COMPONENT> heights{};
    NVJPEG_CALL(nvjpegGetImageInfo, handle_.get(), file.data(), file.size(), &components, &subsampling, widths.data(),
                heights.data());
    const Tensor& pixels = pixels_.emplace_back(Tensor::empty({heights[0], widths[0], 3}, DType::kUInt8, device_));
    outputs_.push_back({{pixels.data<uint8_t>()}, {static_cast<size_t>(widths[0]) * 3}});
    starts_.push_back(file.data());
    lengths_.push_back(file.size());
  }

  Device device_;
  std::vector<Tensor> pixels_;
  Owned<nvjpegHandle_t, destroy_handle> handle_;
  Owned<nvjpegJpegState_t, destroy_state> state_;
  std::vector<const unsigned char*> starts_;
  std::vector<size_t> lengths_;
  std::vector<nvjpegImage_t> outputs_;
};

}  // namespace

double nvjpeg_rate(Cuda, NvjpegBackend backend, std::span<const std::string> files, double seconds) {
  std::vector<Bytes> contents;
  for (const std::string& path : files) {
    const File file = File::to_read(path);
    Bytes& bytes = contents.emplace_back(file.size());
    bytes.resize(file.read(bytes.data(), bytes.size()));
  }

  // Several threads, each with its own stream, so that parsing on the host does not leave the GPU idle.
  constexpr int kThreads = 4;
  std::list<BatchDecoder> decoders;
  for (int i = 0; i < kThreads; ++i) {
    decoders
        .emplace_back(backend == NvjpegBackend::kHardware ? NVJPEG_BACKEND_HARDWARE : NVJPEG_BACKEND_GPU_HYBRID,
                      contents, Device::cuda(cuda_context().index))
        .decode();
  }

  const double start = seconds_since_start();
  std::vector<std::future<size_t>> counts;
  counts.reserve(kThreads);
  for (BatchDecoder& decoder : decoders) {
    counts.push_back(std::async(std::launch::async, [&] {
      size_t images = 0;
      for (; seconds_since_start() < start + seconds; images += files.size()) decoder.decode();
      return images;
    }));
  }
  size_t images = 0;
  for (std::future<size_t>& count : counts) images += count.get();
  return static_cast<double>(images) / (seconds_since_start() - start);
}

}  // namespace mezzo
