#include "mezzo/framework/data/file_stream.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "mezzo/framework/data/framing.h"
#include "mezzo/framework/data/readers.h"
#include "mezzo/framework/runtime/thread_pool.h"

namespace mezzo {

FileStream::FileStream(ImageSet images, const Sampling& sampling, double min_crop_area, Device device)
    : images_(std::move(images)), sampling_(sampling), min_crop_area_(min_crop_area), device_(device) {
  require_room(std::ssize(slots_) * sampling.batch_size, images_.format(), "four batches ahead");
  for (Slot& slot : slots_) {
    if (!if_cuda(device, [&](auto cuda) { slot.memory = pinned_memory(cuda, parcel_bytes()); }))
      slot.memory = std::make_shared_for_overwrite<int64_t[]>(ceil_div(parcel_bytes(), sizeof(int64_t)));
  }
}

FileStream::~FileStream() { abandon(); }

int64_t FileStream::parcel_bytes() const {
  return sampling_.batch_size * (int64_t{sizeof(Draw) + sizeof(int32_t)} + images_.image_bytes());
}

FileStream::Parcel FileStream::parcel_at(void* memory) const {
  auto* draws = static_cast<Draw*>(memory);
  auto* labels = reinterpret_cast<int32_t*>(draws + sampling_.batch_size);
  return {draws, labels, reinterpret_cast<uint8_t*>(labels + sampling_.batch_size)};
}

void FileStream::fill(const Parcel& parcel, int64_t batch) const {
  const ImageFormat format = images_.format();
  const bool crops = format.photographs && sampling_.augment;
  parallel_for(sampling_.batch_size, 1, [&](int64_t slot, int64_t) {
    Draw& draw = parcel.draws[slot] = sampling_.draw(batch, slot);
    if (draw.image < 0 || abandoning_) return;
    const Image image = read_image(images_.files[draw.image], format, [&](int64_t height, int64_t width) {
      return crops ? random_box(height, width, min_crop_area_, draw.crop_key) : centre_box(height, width, format);
    });
    std::ranges::copy(image.pixels, parcel.pixels + slot * images_.image_bytes());
    parcel.labels[slot] = images_.labels[draw.image];
    draw.image = slot;
    if (crops) draw.down = draw.right = 0;
  });
}

void FileStream::start(int64_t batch) {
  Slot& slot = slots_[batch % slots_.size()];
  if (slot.await_copy) std::exchange(slot.await_copy, nullptr)();
  slot.filled =
      std::async(std::launch::async, [this, parcel = parcel_at(slot.memory.get()), batch] { fill(parcel, batch); });
}

void FileStream::send(void* to) {
  if (first_unstarted_ == next_) start(first_unstarted_++);
  Slot& slot = slots_[next_ % slots_.size()];
  ++next_;
  slot.filled.get();
  const bool queued = if_cuda(device_, [&](auto cuda) {
    queue_copy(cuda, to, slot.memory.get(), parcel_bytes());
    slot.await_copy = mark_queue(cuda);
  });
  if (!queued) std::memcpy(to, slot.memory.get(), parcel_bytes());

  // A set in order is usually read once, so nothing is decoded past its end.
  int64_t end = next_ + std::ssize(slots_) - 1;
  if (!sampling_.shuffle) end = std::min(end, round_up(next_, sampling_.batches_per_epoch()));
  while (first_unstarted_ < end) start(first_unstarted_++);
}

void FileStream::seek(int64_t batch) {
  if (batch == next_) return;
  abandon();
  next_ = first_unstarted_ = batch;
}

void FileStream::abandon() {
  abandoning_ = true;
  for (Slot& slot : slots_) slot.filled = {};  // waits for its thread
  abandoning_ = false;
}

}  // namespace mezzo
