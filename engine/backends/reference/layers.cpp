#include <cmath>

#include "engine/backends/reference/kernels.h"
#include "engine/ops/convolution.h"
#include "engine/ops/gather.h"

namespace traind::reference {
namespace {

// Calls visit(x, w, y), three element indices, for each product x * w that is added to y.
template <typename Visit>
void for_each_product(const Launch& launch, Visit visit) {
  const auto& conv = launch.get<Convolution>();
  const Window& window = conv.window;
  const int64_t group_inputs = conv.in_channels / conv.groups;
  const int64_t group_outputs = conv.out_channels / conv.groups;
  for (int64_t sample = 0; sample < conv.batch; ++sample) {
    for (int64_t pixel = 0; pixel < window.output_pixels(); ++pixel) {
      window.for_each_source(pixel, [&](int64_t tap, int64_t source) {
        for (int64_t out = 0; out < conv.out_channels; ++out) {
          const int64_t x = (sample * window.input_pixels() + source) * conv.in_channels;
          const int64_t w = (out * window.taps() + tap) * group_inputs;
          const int64_t y = (sample * window.output_pixels() + pixel) * conv.out_channels + out;
          for (int64_t in = 0; in < group_inputs; ++in) visit(x + out / group_outputs * group_inputs + in, w + in, y);
        }
      });
    }
  }
}

// Calls visit(tap, x, y) for each element x in the window of each element y, a window's taps in order.
template <typename Visit>
void for_each_candidate(const Launch& launch, Visit visit) {
  const auto& window = launch.get<Window>();
  const Shape& shape = launch.inputs[0].layout.shape;
  const int64_t channels = shape.back();
  for (int64_t y = 0; y < shape[0] * window.output_pixels() * channels; ++y) {
    const int64_t sample = y / channels / window.output_pixels();
    window.for_each_source(y / channels % window.output_pixels(), [&](int64_t tap, int64_t source) {
      visit(static_cast<double>(tap), (sample * window.input_pixels() + source) * channels + y % channels, y);
    });
  }
}

// Calls visit(an element of a gather's result, the element of the table that it is).
template <typename Visit>
void for_each_gathered(const Shape& table, const View& indices, const Array& values, Visit visit) {
  const Shape result{table[0], indices.layout.shape[1], table[2]};
  const Dims strides = Layout::dense(indices.layout.shape).strides_over(result);
  for (int64_t i = 0; i < result.count(); ++i) {
    const int64_t row = gathered_row(static_cast<int64_t>(values[offset_of(i, result, strides)]), table[1]);
    visit(i, (i / result[2] / result[1] * table[1] + row) * table[2] + i % table[2]);
  }
}

}  // namespace

void matmul(const Launch& launch, const Arrays& inputs, Arrays& outputs) {
  const int64_t depth = launch.inputs[1].layout.shape[0];
  const int64_t columns = launch.inputs[1].layout.shape[1];
  for (int64_t i = 0; i < std::ssize(outputs[0]); ++i) {
    for (int64_t k = 0; k < depth; ++k) {
      outputs[0][i] += inputs[0][i / columns * depth + k] * inputs[1][k * columns + i % columns];
    }
  }
}

void conv(const Launch& launch, const Arrays& inputs, Arrays& outputs) {
  for_each_product(launch, [&](int64_t x, int64_t w, int64_t y) { outputs[0][y] += inputs[0][x] * inputs[1][w]; });
}

void conv_input_gradient(const Launch& launch, const Arrays& inputs, Arrays& outputs) {
  for_each_product(launch, [&](int64_t x, int64_t w, int64_t y) { outputs[0][x] += inputs[0][y] * inputs[1][w]; });
}

void conv_weight_gradient(const Launch& launch, const Arrays& inputs, Arrays& outputs) {
  for_each_product(launch, [&](int64_t x, int64_t w, int64_t y) { outputs[0][w] += inputs[0][x] * inputs[1][y]; });
}

void max_pool(const Launch& launch, const Arrays& inputs, Arrays& outputs) {
  std::vector<bool> seen(outputs[0].size());
  for_each_candidate(launch, [&](double tap, int64_t x, int64_t y) {
    if (seen[y] && !(inputs[0][x] > outputs[0][y]) && !std::isnan(inputs[0][x])) return;
    seen[y] = true;
    outputs[0][y] = inputs[0][x];
    outputs[1][y] = tap;
  });
}

void max_pool_gradient(const Launch& launch, const Arrays& inputs, Arrays& outputs) {
  for_each_candidate(launch, [&](double tap, int64_t x, int64_t y) {
    if (inputs[1][y] == tap) outputs[0][x] += inputs[0][y];
  });
}

void average_pool(const Launch& launch, const Arrays& inputs, Arrays& outputs) {
  const auto taps = static_cast<double>(launch.get<Window>().taps());
  for_each_candidate(launch, [&](double /*tap*/, int64_t x, int64_t y) { outputs[0][y] += inputs[0][x] / taps; });
}

void average_pool_gradient(const Launch& launch, const Arrays& inputs, Arrays& outputs) {
  const auto taps = static_cast<double>(launch.get<Window>().taps());
  for_each_candidate(launch, [&](double /*tap*/, int64_t x, int64_t y) { outputs[0][x] += inputs[0][y] / taps; });
}

void gather(const Launch& launch, const Arrays& inputs, Arrays& outputs) {
  for_each_gathered(launch.inputs[0].layout.shape, launch.inputs[1], inputs[1],
                    [&](int64_t y, int64_t x) { outputs[0][y] = inputs[0][x]; });
}

void gather_gradient(const Launch& launch, const Arrays& inputs, Arrays& outputs) {
  for_each_gathered(launch.outputs[0].layout.shape, launch.inputs[1], inputs[1],
                    [&](int64_t y, int64_t x) { outputs[0][x] += inputs[0][y]; });
}

}  // namespace traind::reference
