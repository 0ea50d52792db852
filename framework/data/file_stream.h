#pragma once

#include <array>
#include <atomic>
#include <future>

#include "mezzo/framework/data/gpu_stage.h"
#include "mezzo/framework/data/loader.h"
#include "mezzo/framework/data/sampling.h"

namespace mezzo {

// Decodes the coming batches of a set of files in the background, into the device's memory.
class FileStream {
 public:
  // A batch as bytes, which the device shifts, mirrors and normalises.
  struct Parcel {
    Draw* draws;
    int32_t* labels;
    uint8_t* pixels;
  };

  FileStream(ImageSet images, std::shared_ptr<const Sampling> sampling, const LoaderOptions& options, Device device);
  ~FileStream();
  FileStream(const FileStream&) = delete;
  FileStream& operator=(const FileStream&) = delete;

  int64_t parcel_bytes() const;
  Parcel parcel_at(void* memory) const;

  const std::string& file_of(int64_t image) const { return images_.files[image]; }
  bool decodes_on_gpu() const { return decodes_on_gpu_; }

  // Queues a copy of the next batch's parcel to the device's memory, and moves on.
  void send(void* to);
  void seek(int64_t batch);

 private:
  struct Slot {
    std::shared_ptr<void> memory;
    // With a GPU: the parcel there.
    Tensor staged;
    void* staged_memory = nullptr;
    std::unique_ptr<GpuStage> stage;
    std::future<void> filled;
    std::function<void()> await_copy;
  };

  void start(int64_t batch);
  void fill(const Slot& slot, int64_t batch) const;
  Framing framing_of(const Draw& draw) const;
  void decode_on_cpu(const Draw& draw, uint8_t* into) const;
  // False for a file that cannot be read, if the options say to go on.
  bool succeeds(int64_t image, const std::function<void()>& reading) const;
  void abandon();

  ImageSet images_;
  std::shared_ptr<const Sampling> sampling_;
  LoaderOptions options_;
  Device device_;
  bool decodes_on_gpu_ = false;
  // One is being copied while the rest are filled. Batch n has slot n modulo their number.
  std::array<Slot, 4> slots_;
  int64_t next_ = 0;
  int64_t first_unstarted_ = 0;
  std::atomic<bool> abandoning_ = false;
};

}  // namespace mezzo
