#include "tests/engine/gpu_layers/random_convolution.h"

#include <fmt/core.h>

#include "engine/ops/convolution.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/reduction.h"

namespace traind::conformance {

Case random_convolution(uint64_t seed, bool with_passes) {
  return {fmt::format("seed {}", seed), [=](Builder& b) {
            Random random{seed};
            const auto between = [&](int64_t least, int64_t most) { return least + random.below(most - least + 1); };
            const bool is_depthwise = random.below(3) == 0;
            const int64_t unit = int64_t{1} << random.below(4);
            const int64_t groups = is_depthwise ? unit * between(1, 11) : between(1, 2);
            const auto channels = [&] { return is_depthwise ? 1 : unit * between(1, 5); };
            Shape x{between(1, 3)};
            Shape weight{groups * channels()};
            Dims stride;
            Dims padding;
            Dims dilation;
            for (int64_t axis = between(1, 3); axis > 0; --axis) {
              weight.push_back(between(1, 4));
              stride.push_back(between(1, 4));
              dilation.push_back(between(1, 3));
              padding.push_back(between(0, weight.back() / 2));
              x.push_back((weight.back() - 1) * dilation.back() + between(3, 9));
            }
            weight.push_back(channels());
            x.push_back(groups * weight.back());
            // A pass that writes a gradient of the case itself joins no product.
            const auto scaled = [&](Value whole) { return sin(cast(whole, b.dtype()) * exp(b.input({x.back()}))); };
            const Value images = with_passes ? scaled(b.integers(x, 7)) : b.input(x);
            const Value y = conv(images, b.input(weight), {stride, padding, dilation, groups});
            if (!with_passes) return y;
            const Value variance = moments(y, {weight[0]}).variance;
            return y * variance + mean(b.input({1024, 1024}), {});
          }};
}

}  // namespace traind::conformance
