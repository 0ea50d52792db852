#include "mezzo/models/whitening.h"

#include <Eigen/Eigenvalues>

namespace mezzo {
namespace {

// The images are normalised, so their patches have a mean of about 0.
Eigen::MatrixXd patch_covariance(const Tensor& images, int64_t height, int64_t width) {
  const std::vector<float> pixels = images.values();
  const int64_t channels = images.size(3);
  const int64_t row_length = width * channels;
  const int64_t down = images.size(1) - height + 1;
  const int64_t across = images.size(2) - width + 1;
  Eigen::MatrixXd patches(height * row_length, down * across);
  Eigen::MatrixXd sums = Eigen::MatrixXd::Zero(patches.rows(), patches.rows());
  for (int64_t image = 0; image < images.size(0); ++image) {
    for (int64_t patch = 0; patch < patches.cols(); ++patch) {
      for (int64_t row = 0; row < height; ++row) {
        const int64_t pixel = (image * images.size(1) + patch / across + row) * images.size(2) + patch % across;
        std::copy_n(&pixels[pixel * channels], row_length, &patches(row * row_length, patch));
      }
    }
    sums += patches * patches.transpose();
  }
  return sums / static_cast<double>(images.size(0) * patches.cols());
}

}  // namespace

void start_as_whitening(const Tensor& filters, const Tensor& images, double epsilon) {
  const Eigen::SelfAdjointEigenSolver<Eigen::MatrixXd> solver(
      patch_covariance(images, filters.size(1), filters.size(2)));
  const int64_t length = solver.eigenvalues().size();
  const int64_t half = filters.size(0) / 2;
  std::vector<float> values = filters.values();
  for (int64_t filter = 0; filter < std::min(half, length); ++filter) {
    const int64_t component = length - 1 - filter;  // the solver lists the weakest first
    for (int64_t i = 0; i < length; ++i) {
      const double weight = solver.eigenvectors()(i, component) / std::sqrt(solver.eigenvalues()(component) + epsilon);
      values[filter * length + i] = static_cast<float>(weight);
      values[(half + filter) * length + i] = static_cast<float>(-weight);
    }
  }
  filters.detach().copy_from(Tensor::from_values(values, filters.shape()));
}

}  // namespace mezzo
