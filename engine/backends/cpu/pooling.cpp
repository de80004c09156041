#include "engine/ops/pooling.h"

#include <utility>

#include "engine/backends/cpu/kernels.h"
#include "engine/backends/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "engine/backends/cpu/pooling.cpp"
#include <hwy/foreach_target.h>  // Must come before the other headers of Highway.

#include <hwy/highway.h>

// The loops over channels are left to the compiler, which vectorises them for each instruction set.
HWY_BEFORE_NAMESPACE();
namespace traind::cpu::HWY_NAMESPACE {
namespace {

void keep_larger(const float* HWY_RESTRICT x, uint8_t tap, int64_t channels, float* HWY_RESTRICT y,
                 uint8_t* HWY_RESTRICT taps) {
  for (int64_t c = 0; c < channels; ++c) {
    const bool wins = static_cast<bool>(static_cast<int>(x[c] > y[c]) | static_cast<int>(__builtin_isnan(x[c]) != 0));
    const float value = wins ? x[c] : y[c];
    const uint8_t winner = wins ? tap : taps[c];
    y[c] = value;
    taps[c] = winner;
  }
}

void add_where_won(const float* HWY_RESTRICT dy, const uint8_t* HWY_RESTRICT taps, uint8_t tap, int64_t channels,
                   float* HWY_RESTRICT dx) {
  for (int64_t c = 0; c < channels; ++c) {
    const float gradient = dy[c];
    dx[c] += taps[c] == tap ? gradient : 0.0F;
  }
}

void add_scaled(const float* HWY_RESTRICT from, float scale, int64_t channels, float* HWY_RESTRICT to) {
  for (int64_t c = 0; c < channels; ++c) to[c] += scale * from[c];
}

}  // namespace

void max_pool_sample(const Window& window, int64_t channels, const Addresses& addresses, int64_t sample) {
  const float* x = addresses.input(0) + sample * window.input_pixels() * channels;
  for (int64_t pixel = 0; pixel < window.output_pixels(); ++pixel) {
    const int64_t at = (sample * window.output_pixels() + pixel) * channels;
    float* y = addresses.output(0) + at;
    uint8_t* taps = addresses.output<uint8_t>(1) + at;
    bool first = true;
    window.for_each_source(pixel, [&](int64_t tap, int64_t source) {
      if (std::exchange(first, false)) {
        std::copy_n(x + source * channels, channels, y);
        std::fill_n(taps, channels, tap);
      } else {
        keep_larger(x + source * channels, tap, channels, y, taps);
      }
    });
  }
}

void max_pool_gradient_sample(const Window& window, int64_t channels, const Addresses& addresses, int64_t sample) {
  float* dx = addresses.output(0) + sample * window.input_pixels() * channels;
  std::fill_n(dx, window.input_pixels() * channels, 0.0F);
  for (int64_t pixel = 0; pixel < window.output_pixels(); ++pixel) {
    const int64_t at = (sample * window.output_pixels() + pixel) * channels;
    window.for_each_source(pixel, [&](int64_t tap, int64_t source) {
      add_where_won(addresses.input(0) + at, addresses.input<uint8_t>(1) + at, tap, channels, dx + source * channels);
    });
  }
}

void average_pool_sample(const Window& window, int64_t channels, const Addresses& addresses, int64_t sample) {
  const float share = 1 / static_cast<float>(window.taps());
  const float* x = addresses.input(0) + sample * window.input_pixels() * channels;
  float* y = addresses.output(0) + sample * window.output_pixels() * channels;
  for (int64_t pixel = 0; pixel < window.output_pixels(); ++pixel, y += channels) {
    std::fill_n(y, channels, 0.0F);
    window.for_each_source(pixel,
                           [&](int64_t, int64_t source) { add_scaled(x + source * channels, share, channels, y); });
  }
}

void average_pool_gradient_sample(const Window& window, int64_t channels, const Addresses& addresses, int64_t sample) {
  const float share = 1 / static_cast<float>(window.taps());
  const float* dy = addresses.input(0) + sample * window.output_pixels() * channels;
  float* dx = addresses.output(0) + sample * window.input_pixels() * channels;
  std::fill_n(dx, window.input_pixels() * channels, 0.0F);
  for (int64_t pixel = 0; pixel < window.output_pixels(); ++pixel, dy += channels) {
    window.for_each_source(pixel,
                           [&](int64_t, int64_t source) { add_scaled(dy, share, channels, dx + source * channels); });
  }
}

}  // namespace traind::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace traind::cpu {
namespace {

HWY_EXPORT(max_pool_sample);
HWY_EXPORT(max_pool_gradient_sample);
HWY_EXPORT(average_pool_sample);
HWY_EXPORT(average_pool_gradient_sample);

class PoolKernel final : public CpuKernel {
 public:
  using SampleFunction = void (*)(const Window& window, int64_t channels, const Addresses& addresses, int64_t sample);

  PoolKernel(const Launch& launch, SampleFunction function)
      : window_(launch.get<Window>()), shape_(launch.inputs[0].layout.shape), function_(function) {}

  void run(const Addresses& addresses) override {
    for_each_task(shape_[0],
                  [&](int64_t sample, int /*thread*/) { function_(window_, shape_.back(), addresses, sample); });
  }

 private:
  Window window_;
  Shape shape_;
  SampleFunction function_;
};

}  // namespace

KernelPtr make_max_pool(const Launch& launch) {
  return std::make_unique<PoolKernel>(launch, HWY_DYNAMIC_DISPATCH(max_pool_sample));
}

KernelPtr make_max_pool_gradient(const Launch& launch) {
  return std::make_unique<PoolKernel>(launch, HWY_DYNAMIC_DISPATCH(max_pool_gradient_sample));
}

KernelPtr make_average_pool(const Launch& launch) {
  return std::make_unique<PoolKernel>(launch, HWY_DYNAMIC_DISPATCH(average_pool_sample));
}

KernelPtr make_average_pool_gradient(const Launch& launch) {
  return std::make_unique<PoolKernel>(launch, HWY_DYNAMIC_DISPATCH(average_pool_gradient_sample));
}

}  // namespace traind::cpu
#endif
