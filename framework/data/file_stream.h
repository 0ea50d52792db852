#pragma once

#include <array>
#include <atomic>
#include <future>

#include "mezzo/framework/data/dataset.h"
#include "mezzo/framework/data/sampling.h"

namespace mezzo {

// Decodes the coming batches of a set of files in the background, into memory that a GPU copies from by itself.
class FileStream {
 public:
  // A batch as bytes, which the device shifts, mirrors and normalises.
  struct Parcel {
    Draw* draws;
    int32_t* labels;
    uint8_t* pixels;
  };

  FileStream(ImageSet images, const Sampling& sampling, double min_crop_area, Device device);
  ~FileStream();
  FileStream(const FileStream&) = delete;
  FileStream& operator=(const FileStream&) = delete;

  int64_t parcel_bytes() const;
  Parcel parcel_at(void* memory) const;

  // Queues a copy of the next batch's parcel to the device's memory, and moves on.
  void send(void* to);
  void seek(int64_t batch);

 private:
  struct Slot {
    std::shared_ptr<void> memory;
    std::future<void> filled;
    std::function<void()> await_copy;
  };

  void start(int64_t batch);
  void fill(const Parcel& parcel, int64_t batch) const;
  void abandon();

  ImageSet images_;
  Sampling sampling_;
  double min_crop_area_;
  Device device_;
  // One is being copied while the rest are filled. Batch n has slot n modulo their number.
  std::array<Slot, 4> slots_;
  int64_t next_ = 0;
  int64_t first_unstarted_ = 0;
  std::atomic<bool> abandoning_ = false;
};

}  // namespace mezzo
