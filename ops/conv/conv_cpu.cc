// Convolution as matrix products over patches of the input, a few at a time so that they stay in the cache.

#include <algorithm>

#include "mezzo/framework/runtime/thread_pool.h"
#include "mezzo/framework/tensor/elements.h"
#include "mezzo/ops/conv/kernels.h"
#include "mezzo/ops/matmul/gemm.h"
#include "mezzo/ops/reduce/kernels.h"

namespace mezzo {
namespace {

// One image and the patches of one strip of its output pixels.
class Patches {
 public:
  explicit Patches(const ConvGeometry& geometry)
      : geometry_(geometry),
        depth_(geometry.in_channels / geometry.groups),
        pixels_(geometry.out_pixels() / geometry.batch),
        strip_(std::min(pixels_, std::max<int64_t>(kPatchFloats / geometry.patch_size(), 64))),
        image_(geometry.rows.length * geometry.columns.length * geometry.in_channels),
        patches_(strip_ * geometry.patch_size()),
        outputs_(pixels_ * geometry.out_channels) {}

  std::vector<float>& image() { return image_; }
  std::vector<float>& outputs() { return outputs_; }

  // What one group's product over one strip works on.
  struct Strip {
    LinearShape shape;
    FloatMatrix patches;
    FloatMatrix outputs;
    int64_t first_weight;
    int64_t first_pixel;
    int64_t group;
  };

  template <class Work>
  void each_strip(Work work) {
    const int64_t size = geometry_.patch_size();
    const int64_t filters = geometry_.out_channels / geometry_.groups;
    for (int64_t first = 0; first < pixels_; first += strip_) {
      for (int64_t group = 0; group < geometry_.groups; ++group) {
        work(Strip{{std::min(strip_, pixels_ - first), size, filters},
                   {patches_.data(), size},
                   {&outputs_[first * geometry_.out_channels + group * filters], geometry_.out_channels},
                   group * filters * size,
                   first,
                   group});
      }
    }
  }

  void clear() { std::ranges::fill(patches_, 0); }

  void gather(const Strip& strip) {
    each_run(strip, [](float* patch, const float* pixels, int64_t count) {
      pixels != nullptr ? std::copy_n(pixels, count, patch) : std::fill_n(patch, count, 0);
    });
  }

  void scatter(const Strip& strip) {
    each_run(strip, [](const float* patch, float* pixels, int64_t count) {
      if (pixels != nullptr) std::transform(patch, patch + count, pixels, pixels, std::plus());
    });
  }

 private:
  static constexpr int64_t kPatchFloats = 1 << 15;

  // Calls work(patch, pixels, count) for each run that is contiguous in both; `pixels` is null in the padding.
  template <class Work>
  void each_run(const Strip& strip, Work work) {
    const ConvAxis rows = geometry_.rows;
    const ConvAxis columns = geometry_.columns;
    const int64_t width = columns.out_length();
    float* patch = patches_.data();
    for (int64_t pixel = strip.first_pixel; pixel < strip.first_pixel + strip.shape.rows; ++pixel) {
      const int64_t top = pixel / width * rows.stride - rows.padding;
      const int64_t left = pixel % width * columns.stride - columns.padding;
      const bool whole_rows =
          geometry_.groups == 1 && columns.dilation == 1 && left >= 0 && left + columns.filter <= columns.length;
      const int64_t taps = whole_rows ? columns.filter : 1;
      for (int64_t r = 0; r < rows.filter; ++r) {
        for (int64_t s = 0; s < columns.filter; s += taps, patch += taps * depth_) {
          const int64_t h = top + r * rows.dilation;
          const int64_t w = left + s * columns.dilation;
          const bool inside = h >= 0 && h < rows.length && w >= 0 && w < columns.length;
          work(patch,
               inside ? &image_[(h * columns.length + w) * geometry_.in_channels + strip.group * depth_] : nullptr,
               taps * depth_);
        }
      }
    }
  }

  ConvGeometry geometry_;
  int64_t depth_;
  int64_t pixels_;
  int64_t strip_;
  std::vector<float> image_;
  std::vector<float> patches_;
  std::vector<float> outputs_;
};

// A fixed number of slices, so that the weight gradient does not depend on the thread count.
int64_t images_per_slice(const ConvTask& task) { return ceil_div(task.geometry.batch, 16); }

template <class Work>
void each_image(const ConvTask& task, Work work) {
  parallel_for(task.geometry.batch, images_per_slice(task), [&](int64_t begin, int64_t end) {
    Patches patches(task.geometry);
    for (int64_t image = begin; image < end; ++image) work(patches, image);
  });
}

void read_image(const Elements& from, int64_t image, std::vector<float>& into) {
  from.read(image * std::ssize(into), into);
}

void run_forward(const ConvTask& task, float* weight, const Elements& y) {
  const Elements x(task.x);
  each_image(task, [&](Patches& patches, int64_t image) {
    read_image(x, image, patches.image());
    std::ranges::fill(patches.outputs(), 0);
    patches.each_strip([&](const Patches::Strip& strip) {
      patches.gather(strip);
      add_product(strip.shape.forward(), strip.patches, {weight + strip.first_weight, strip.shape.in}, strip.outputs);
    });
    y.write(image * std::ssize(patches.outputs()), patches.outputs());
  });
}

void run_input_gradient(const ConvTask& task, float* weight, const Elements& dx) {
  const Elements dy(task.dy);
  each_image(task, [&](Patches& patches, int64_t image) {
    read_image(dy, image, patches.outputs());
    std::ranges::fill(patches.image(), 0);
    patches.each_strip([&](const Patches::Strip& strip) {
      patches.clear();
      add_product(strip.shape.input_gradient(), strip.outputs, {weight + strip.first_weight, strip.shape.in},
                  strip.patches);
      patches.scatter(strip);
    });
    dx.write(image * std::ssize(patches.image()), patches.image());
  });
}

void run_weight_gradient(const ConvTask& task, const Tensor& result) {
  const Elements x(task.x);
  const Elements dy(task.dy);
  const int64_t size = result.numel();
  const Tensor slices = Tensor::zeros({ceil_div(task.geometry.batch, images_per_slice(task)), size});
  each_image(task, [&, sums = slices.data<float>()](Patches& patches, int64_t image) {
    float* sum = sums + image / images_per_slice(task) * size;
    read_image(x, image, patches.image());
    read_image(dy, image, patches.outputs());
    patches.each_strip([&](const Patches::Strip& strip) {
      patches.gather(strip);
      add_product(strip.shape.weight_gradient(), strip.outputs, strip.patches,
                  {sum + strip.first_weight, strip.shape.in});
    });
  });
  sum_rows(Cpu{}, slices, result);
}

}  // namespace

WithSums convolve(Cpu cpu, const ConvTask& task) {
  if (task.with_sums) return convolve_then_sum(cpu, task);
  const Tensor result = task.new_result().values;
  if (const ConvGeometry& of = task.geometry; of.groups == of.in_channels && of.groups == of.out_channels) {
    convolve_depthwise(cpu, task, result);
  } else if (task.pass == ConvPass::kWeightGradient) {
    run_weight_gradient(task, result);
  } else {
    const Tensor weight = task.weight.to(DType::kFloat32);
    (task.pass == ConvPass::kForward ? run_forward : run_input_gradient)(task, weight.data<float>(), Elements(result));
  }
  return {result};
}

}  // namespace mezzo
