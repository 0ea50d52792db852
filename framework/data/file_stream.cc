#include "mezzo/framework/data/file_stream.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "mezzo/framework/data/readers.h"
#include "mezzo/framework/image/framing.h"
#include "mezzo/framework/runtime/error.h"
#include "mezzo/framework/runtime/util/thread_pool.h"

namespace mezzo {

FileStream::FileStream(ImageSet images, std::shared_ptr<const Sampling> sampling, const LoaderOptions& options,
                       Device device)
    : images_(std::move(images)), sampling_(std::move(sampling)), options_(options), device_(device) {
  require_room(std::ssize(slots_) * sampling_->batch_size, images_.format(), "four batches ahead");
  const bool on_gpu = if_cuda(device, [&](auto cuda) {
    decodes_on_gpu_ = options.decode_on_gpu && images_.photographs && why_no_jpeg_engines(cuda).empty();
    for (Slot& slot : slots_) {
      slot.memory = pinned_memory(cuda, parcel_bytes());
      slot.staged = Tensor::empty({parcel_bytes()}, DType::kUInt8, device);
      slot.staged_memory = slot.staged.data();
      slot.stage = make_gpu_stage(cuda, decodes_on_gpu_);
      slot.await_copy = mark_queue(cuda);  // queued work may still use the memory just handed out
    }
  });
  if (on_gpu) return;
  for (Slot& slot : slots_)
    slot.memory = std::make_shared_for_overwrite<int64_t[]>(ceil_div(parcel_bytes(), sizeof(int64_t)));
}

FileStream::~FileStream() { abandon(); }

int64_t FileStream::parcel_bytes() const {
  return sampling_->batch_size * (int64_t{sizeof(Draw) + sizeof(int32_t)} + images_.image_bytes());
}

FileStream::Parcel FileStream::parcel_at(void* memory) const {
  auto* draws = static_cast<Draw*>(memory);
  auto* labels = reinterpret_cast<int32_t*>(draws + sampling_->batch_size);
  return {draws, labels, reinterpret_cast<uint8_t*>(labels + sampling_->batch_size)};
}

Framing FileStream::framing_of(const Draw& draw) const {
  return [this, key = draw.key](int64_t height, int64_t width) {
    const double aspect = static_cast<double>(images_.width) / static_cast<double>(images_.height);
    return images_.photographs && images_.resizing.crops_at_random && sampling_->augment
               ? random_box(height, width, options_.min_crop_area, key, aspect)
               : centre_box(height, width, images_.format());
  };
}

void FileStream::decode_on_cpu(const Draw& draw, uint8_t* into) const {
  std::ranges::copy(read_image(images_.files[draw.image], images_.format(), framing_of(draw)).pixels, into);
}

bool FileStream::succeeds(int64_t image, const std::function<void()>& reading) const try {
  reading();
  return true;
} catch (const InvalidInput& error) {
  if (!options_.on_unreadable) throw;
  options_.on_unreadable(image, error.what());
  return false;
}

void FileStream::fill(const Slot& slot, int64_t batch) const {
  const Parcel parcel = parcel_at(slot.memory.get());
  const int64_t bytes = images_.image_bytes();
  std::vector<GpuJpeg> jpegs(sampling_->batch_size);
  parallel_for(sampling_->batch_size, 1, [&](int64_t place, int64_t) {
    Draw& draw = parcel.draws[place] = sampling_->draw(batch, place);
    if (draw.image < 0 || abandoning_) return;
    const bool is_read = succeeds(draw.image, [&] {
      if (decodes_on_gpu_) {
        std::vector<uint8_t> file = read_image_file(images_.files[draw.image]);
        const std::optional<Cutout> cutout = cutout_of_plain_jpeg(file, images_.format(), framing_of(draw));
        if (cutout && GpuStage::fits(*cutout))
          jpegs[place] = {std::move(file), *cutout, parcel_at(slot.staged_memory).pixels + place * bytes};
      }
      if (jpegs[place].image == nullptr) decode_on_cpu(draw, parcel.pixels + place * bytes);
    });
    parcel.labels[place] = images_.labels[draw.image];
    draw.image = is_read ? place : -1;
    if (images_.photographs) draw.down = draw.right = 0;
  });
  if (!slot.stage || abandoning_) return;

  slot.stage->upload(slot.staged_memory, slot.memory.get(), parcel_bytes());
  std::vector<const GpuJpeg*> plain;
  for (const GpuJpeg& jpeg : jpegs) {
    if (jpeg.image != nullptr) plain.push_back(&jpeg);
  }
  for (const GpuJpeg* refused : slot.stage->decode(plain, images_.channels)) {
    const Draw draw = sampling_->draw(batch, refused - jpegs.data());
    if (succeeds(draw.image, [&] { decode_on_cpu(draw, parcel.pixels); }))
      slot.stage->upload(refused->image, parcel.pixels, bytes);
  }
}

void FileStream::start(int64_t batch) {
  Slot& slot = slots_[batch % slots_.size()];
  if (slot.await_copy) std::exchange(slot.await_copy, nullptr)();
  slot.filled = std::async(std::launch::async, [this, &slot, batch] { fill(slot, batch); });
}

void FileStream::send(void* to) {
  if (first_unstarted_ == next_) start(first_unstarted_++);
  Slot& slot = slots_[next_ % slots_.size()];
  ++next_;
  slot.filled.get();
  const bool queued = if_cuda(device_, [&](auto cuda) {
    queue_copy(cuda, to, slot.staged_memory, parcel_bytes());
    slot.await_copy = mark_queue(cuda);
  });
  if (!queued) std::memcpy(to, slot.memory.get(), parcel_bytes());

  // A set in order is usually read once, so nothing is decoded past its end.
  int64_t end = next_ + std::ssize(slots_) - 1;
  if (!sampling_->shuffle) end = std::min(end, round_up(next_, sampling_->batches_per_epoch()));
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
