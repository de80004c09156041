#include "engine/data/mixing.h"

#include <algorithm>
#include <cmath>

namespace traind {
namespace {

// The logarithm of a draw from Gamma(alpha), since the draw itself underflows for a small alpha. It is Marsaglia and
// Tsang's draw from Gamma(alpha + 1), times a uniform one to the power 1 / alpha.
double log_gamma_draw(double alpha, Random& random) {
  const double mode = alpha + 2.0 / 3;
  while (true) {
    const double normal = random.normal();
    const double scale = std::pow(1 + normal / std::sqrt(9 * mode), 3);
    if (scale > 0 && std::log(random.uniform()) < normal * normal / 2 + mode * (1 - scale + std::log(scale))) {
      return std::log(mode * scale) + std::log(1 - random.uniform()) / alpha;
    }
  }
}

double beta_draw(double alpha, Random& random) {
  const double one = log_gamma_draw(alpha, random);
  return 1 / (1 + std::exp(log_gamma_draw(alpha, random) - one));
}

void blend(std::span<float> one, std::span<float> other, float kept) {
  for (size_t i = 0; i < one.size(); ++i) {
    const float first = one[i];
    const float second = other[i];
    one[i] = kept * first + (1 - kept) * second;
    other[i] = kept * second + (1 - kept) * first;
  }
}

}  // namespace

Mix::Mix(const Mixing& mixing, const Transform& transform, Random random) : transform_(transform) {
  const bool cut = mixing.mixup == 0 || (mixing.cutmix > 0 && random.uniform() < 0.5);
  kept_ = beta_draw(cut ? mixing.cutmix : mixing.mixup, random);
  if (!cut) return;
  const auto place = [&](int64_t extent, int64_t& start, int64_t& length) {
    const int64_t half = static_cast<int64_t>(extent * std::sqrt(1.0 - kept_)) / 2;
    const int64_t centre = random.below(extent);
    start = std::max<int64_t>(centre - half, 0);
    length = std::min(centre + half, extent) - start;
  };
  Box box;
  place(transform.height, box.top, box.height);
  place(transform.width, box.left, box.width);
  kept_ = 1 - static_cast<double>(box.height * box.width) / (transform.height * transform.width);
  box_ = box;
}

void Mix::inputs(std::span<float> one, std::span<float> other) const {
  if (!box_) return blend(one, other, kept_);
  box_->for_each_row(transform_, [&](int64_t first, int64_t count) {
    std::ranges::swap_ranges(one.subspan(first, count), other.subspan(first, count));
  });
}

void Mix::targets(std::span<float> one, std::span<float> other) const { blend(one, other, kept_); }

}  // namespace traind
