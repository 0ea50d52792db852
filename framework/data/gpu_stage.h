#pragma once

#include <memory>

#include "mezzo/framework/image/cutout.h"
#include "mezzo/framework/runtime/device/backend.h"

namespace mezzo {

struct GpuJpeg {
  std::vector<uint8_t> file;
  Cutout cutout;
  uint8_t* image = nullptr;  // where it goes, in GPU memory
};

// Gets a batch ready on a GPU from any one thread at a time, on a stream of its own, so that training does not wait.
class GpuStage {
 public:
  virtual ~GpuStage() = default;

  // These return when the work is done.
  virtual void upload(void* to, const void* from, size_t bytes) = 0;
  // Makes the images, of 1 or 3 channels, with the GPU's JPEG engines. Returns the files that those refuse.
  virtual std::vector<const GpuJpeg*> decode(std::span<const GpuJpeg* const> jpegs, int64_t channels) = 0;

  // The most that is held at full size at once.
  static constexpr int64_t kMaxPixels = 21'000'000;

  static constexpr bool fits(const Cutout& cutout) {
    const auto [shorter, longer] = std::minmax(cutout.stored_height, cutout.stored_width);
    return shorter >= 64 && longer <= 16'384 && shorter * longer <= kMaxPixels;
  }
};

// Why nvJPEG cannot decode in hardware on this GPU; empty if it can. Its other back ends would take cores from
// training.
std::string why_no_jpeg_engines(Cuda);
// Without `decodes`, it only uploads.
std::unique_ptr<GpuStage> make_gpu_stage(Cuda, bool decodes);

}  // namespace mezzo
