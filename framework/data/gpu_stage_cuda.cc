#include <nvjpeg.h>

#include <map>

#include "mezzo/framework/data/cutout_cuda.h"
#include "mezzo/framework/data/gpu_stage.h"
#include "mezzo/framework/runtime/capture/recording_lock.h"
#include "mezzo/framework/runtime/util/require.h"
#include "mezzo/framework/runtime/util/shared_library.h"
#include "mezzo/framework/tensor/tensor.h"

namespace mezzo {
namespace {

const SharedLibrary& library() {
  static const SharedLibrary nvjpeg("libnvjpeg.so.13", "nvJPEG 13");
  return nvjpeg;
}

#define NVJPEG(function) MEZZO_IMPORT(library(), function)

bool succeeded(nvjpegStatus_t status) {
  require<OutOfMemory>(status != NVJPEG_STATUS_ALLOCATOR_FAILURE, "out of GPU memory in nvJPEG");
  return status == NVJPEG_STATUS_SUCCESS;
}

// One for each GPU, shared by all threads and never destroyed.
nvjpegHandle_t engines() {
  static std::map<int, nvjpegHandle_t> handles;
  const auto lock = recording_lock();
  nvjpegHandle_t& handle = handles[cuda_context().index];
  if (handle != nullptr) return handle;
  nvjpegHandle_t made = nullptr;
  const nvjpegStatus_t status = NVJPEG(nvjpegCreateEx)(NVJPEG_BACKEND_HARDWARE, nullptr, nullptr,
                                                       NVJPEG_FLAGS_UPSAMPLING_WITH_INTERPOLATION, &made);
  require<MachineError>(status == NVJPEG_STATUS_SUCCESS, "nvJPEG finds no JPEG engines on this GPU (status {})",
                        static_cast<int>(status));
  return handle = made;
}

using Jpegs = std::span<const GpuJpeg* const>;

// The driver is slow to set a state up, and each validation has a new loader. So states are used again.
std::shared_ptr<nvjpegJpegState> borrow_state(nvjpegHandle_t handle) {
  static auto& idle = *new std::multimap<nvjpegHandle_t, nvjpegJpegState_t>;  // outlives loaders with static lifetime
  const auto give_back = [handle](nvjpegJpegState_t state) {
    const auto lock = recording_lock();
    idle.emplace(handle, state);
  };
  const auto lock = recording_lock();
  if (const auto found = idle.extract(handle)) return {found.mapped(), give_back};
  nvjpegJpegState_t state = nullptr;
  require<MachineError>(succeeded(NVJPEG(nvjpegJpegStateCreate)(handle, &state)), "nvJPEG did not start");
  return {state, give_back};
}

int64_t pixels_of(const GpuJpeg& jpeg) { return jpeg.cutout.stored_height * jpeg.cutout.stored_width; }

class Stage final : public GpuStage {
 public:
  explicit Stage(bool decodes) {
    if (!decodes) return;
    handle_ = engines();
    state_ = borrow_state(handle_);
    memory_ = Tensor::empty({kJobBytes + 3 * kMaxPixels}, DType::kUInt8, Device::cuda(index_));
    jobs_ = memory_.data<CutoutJob>();
    pictures_ = memory_.data<uint8_t>() + kJobBytes;
  }

  void upload(void* to, const void* from, size_t bytes) override {
    check_cuda(cudaSetDevice(index_), "selecting the GPU");
    copy(to, from, bytes);
    finish();
  }

  std::vector<const GpuJpeg*> decode(Jpegs jpegs, int64_t channels) override {
    check_cuda(cudaSetDevice(index_), "selecting the GPU");
    std::vector<const GpuJpeg*> refused;
    while (!jpegs.empty()) {
      size_t count = 0;
      for (int64_t pixels = 0; count < std::min(jpegs.size(), kMaxJobs); ++count) {
        pixels += pixels_of(*jpegs[count]);
        if (pixels > kMaxPixels) break;
      }
      decode_or_split(jpegs.first(count), channels, refused);
      jpegs = jpegs.subspan(count);
    }
    return refused;
  }

 private:
  static constexpr size_t kMaxJobs = 256;
  static constexpr int64_t kJobBytes = kMaxJobs * sizeof(CutoutJob);

  void copy(void* to, const void* from, size_t bytes) {
    check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_.get()), "copying memory");
  }

  void finish() { await(stream_.get())(); }

  // nvJPEG fails a batch as a whole. How a file is decoded must not depend on the others in it.
  void decode_or_split(Jpegs jpegs, int64_t channels, std::vector<const GpuJpeg*>& refused) {
    if (decode_together(jpegs, channels)) return;
    if (jpegs.size() == 1) return refused.push_back(jpegs.front());
    decode_or_split(jpegs.first(jpegs.size() / 2), channels, refused);
    decode_or_split(jpegs.subspan(jpegs.size() / 2), channels, refused);
  }

  bool decode_together(Jpegs jpegs, int64_t channels) {
    std::vector<const uint8_t*> files;
    std::vector<size_t> lengths;
    std::vector<nvjpegImage_t> outputs;
    std::vector<CutoutJob> jobs;
    uint8_t* picture = pictures_;
    for (const GpuJpeg* jpeg : jpegs) {
      const auto& [rows, columns, box, height, width, orientation, interpolation] = jpeg->cutout;
      files.push_back(jpeg->file.data());
      lengths.push_back(jpeg->file.size());
      outputs.push_back({{picture}, {static_cast<size_t>(columns) * 3}});
      jobs.push_back({picture, jpeg->image, AxisFilter(rows, box.top, box.height, height, interpolation),
                      AxisFilter(columns, box.left, box.width, width, interpolation), static_cast<int>(height),
                      static_cast<int>(width), orientation});
      picture += 3 * pixels_of(*jpeg);
    }
    copy(jobs_, jobs.data(), jobs.size() * sizeof(CutoutJob));
    const bool decoded = succeeded(NVJPEG(nvjpegDecodeBatchedInitialize)(
                             handle_, state_.get(), static_cast<int>(jpegs.size()), 1, NVJPEG_OUTPUT_RGBI)) &&
                         succeeded(NVJPEG(nvjpegDecodeBatched)(handle_, state_.get(), files.data(), lengths.data(),
                                                               outputs.data(), stream_.get()));
    if (decoded) cut_out(jobs_, std::ssize(jobs), int64_t{jobs[0].height} * jobs[0].width, channels, stream_.get());
    finish();
    return decoded;
  }

  int index_ = cuda_context().index;
  // Ahead of training: a step's kernels would otherwise keep these waiting.
  Stream stream_ = create_stream(-2);
  nvjpegHandle_t handle_ = nullptr;
  std::shared_ptr<nvjpegJpegState> state_;
  Tensor memory_;
  CutoutJob* jobs_ = nullptr;
  uint8_t* pictures_ = nullptr;
};

}  // namespace

std::string why_no_jpeg_engines(Cuda) try {
  engines();
  return "";
} catch (const MachineError& error) {
  return error.what();
}

std::unique_ptr<GpuStage> make_gpu_stage(Cuda, bool decodes) { return std::make_unique<Stage>(decodes); }

}  // namespace mezzo
