// Every kernel that can run a layer's pass, oneDNN's too, with the one that the CPU back end chooses marked. The rules
// for that choice come from this table. A result is compared with sums in fp64 before it is timed.
//
// FLOP counts the direct algorithm's operations, padding included, so `of_peak` can pass 1. `error` is the root mean
// square of the error over that of the result.

#include <benchmark/benchmark.h>
#include <fmt/core.h>

#include <chrono>
#include <cmath>

#include "bench/peak.h"
#include "engine/backends/cpu/backend.h"
#include "engine/backends/cpu/products/convolutions.h"
#include "engine/tensor/random.h"

namespace traind::cpu {
namespace {

struct Layer {
  const char* model;
  int64_t batch, size, in, out, kernel, stride;
  int rank = 2;
};

constexpr auto kLayers = std::to_array<Layer>({
    {"resnet50", 16, 224, 3, 64, 7, 2},       {"resnet50", 16, 56, 64, 64, 3, 1},
    {"resnet50", 16, 56, 64, 256, 1, 1},      {"resnet50", 16, 56, 256, 64, 1, 1},
    {"resnet50", 16, 56, 128, 128, 3, 2},     {"resnet50", 16, 28, 128, 128, 3, 1},
    {"resnet50", 16, 28, 512, 1024, 1, 2},    {"resnet50", 16, 14, 256, 256, 3, 1},
    {"resnet50", 16, 14, 1024, 256, 1, 1},    {"resnet50", 16, 7, 512, 512, 3, 1},
    {"resnet50", 16, 7, 512, 2048, 1, 1},     {"resnet50", 1, 28, 128, 128, 3, 1},
    {"resnet50", 1, 7, 512, 512, 3, 1},       {"resnet50", 1, 7, 512, 2048, 1, 1},
    {"densenet", 16, 56, 128, 32, 3, 1},      {"densenet", 16, 56, 160, 128, 1, 1},
    {"densenet", 16, 14, 128, 32, 3, 1},      {"densenet", 16, 14, 640, 128, 1, 1},
    {"densenet", 16, 7, 128, 32, 3, 1},       {"efficientnet", 16, 224, 3, 32, 3, 2},
    {"efficientnet", 16, 112, 32, 16, 1, 1},  {"efficientnet", 16, 112, 16, 96, 1, 1},
    {"efficientnet", 16, 56, 144, 24, 1, 1},  {"efficientnet", 16, 28, 40, 240, 1, 1},
    {"efficientnet", 16, 14, 672, 112, 1, 1}, {"efficientnet", 16, 1, 1152, 48, 1, 1},
    {"vit", 16, 224, 3, 384, 16, 16},         {"vit", 16, 197, 384, 1536, 1, 1, 1},
    {"vit", 16, 197, 1536, 384, 1, 1, 1},     {"unet3d", 2, 64, 1, 32, 3, 1, 3},
    {"unet3d", 2, 64, 32, 32, 3, 1, 3},       {"unet3d", 2, 64, 64, 32, 3, 1, 3},
    {"unet3d", 2, 64, 32, 64, 3, 2, 3},       {"unet3d", 2, 64, 32, 64, 2, 2, 3},
    {"unet3d", 2, 64, 32, 3, 1, 1, 3},        {"unet3d", 2, 32, 64, 64, 3, 1, 3},
    {"unet3d", 2, 16, 128, 128, 3, 1, 3},     {"unet3d", 2, 8, 256, 256, 3, 1, 3},
    {"unet3d", 2, 4, 320, 320, 3, 1, 3},      {"resnet18", 128, 28, 1, 64, 7, 2},
    {"resnet18", 128, 7, 64, 64, 3, 1},       {"resnet18", 128, 4, 128, 128, 3, 1},
    {"resnet18", 128, 2, 256, 256, 3, 1},     {"resnet18", 128, 1, 512, 512, 3, 1},
});

enum Tensor { kX, kWeight, kY };

struct Pass {
  const OpDef* op;
  const char* name;
  std::array<Tensor, 3> tensors;  // The two inputs and the output.
};

constexpr auto kPasses = std::to_array<Pass>({
    {&kConv, "forward", {kX, kWeight, kY}},
    {&kConvInputGradient, "input", {kY, kWeight, kX}},
    {&kConvWeightGradient, "weight", {kX, kY, kWeight}},
});

using Factory = std::function<KernelPtr(const Launch&)>;

// A kernel with seeded inputs.
class Runner {
 public:
  Runner(const Factory& make, const Pass& pass, const Convolution& conv)
      : kernel_(make({pass.op, conv})),
        conv_(conv),
        result_(pass.tensors[2]),
        counts_{conv.input_shape().count(), conv.weight_shape().count(), conv.output_shape().count()} {
    kernel_->prepare();
    const auto backend = make_cpu_backend();
    for (const Tensor tensor : {kX, kWeight, kY}) {
      memory_[tensor] = backend->allocate(counts_[tensor] * size_of(DType::kF32));
      if (tensor != result_) fill(tensor);
    }
    workspace_ = backend->allocate(kernel_->workspace_bytes());
    const auto address = [&](int index) { return memory_[pass.tensors[index]].get(); };
    addresses_ = {{address(0), address(1)}, {address(2)}, workspace_.get()};
  }

  double seconds() {
    const auto start = std::chrono::steady_clock::now();
    kernel_->run(addresses_);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  // Over a seeded sample of the result.
  double error() {
    double errors = 0;
    double squares = 1e-30;
    for (int trial = 0; trial < (result_ == kWeight ? 8 : 1000); ++trial) {
      const auto index = static_cast<int64_t>(random_.uniform(0, static_cast<double>(counts_[result_])));
      const double expected = exact(index);
      errors += std::pow(data(result_)[index] - expected, 2);
      squares += expected * expected;
    }
    return std::sqrt(errors / squares);
  }

 private:
  float* data(Tensor tensor) const { return reinterpret_cast<float*>(memory_[tensor].get()); }

  void fill(Tensor tensor) {
    const int64_t period = std::min<int64_t>(counts_[tensor], 1'000'003);  // Drawing every value would take too long.
    float* values = data(tensor);
    std::generate_n(values, period, [&] { return static_cast<float>(random_.uniform(-1, 1)); });
    for (int64_t i = period; i < counts_[tensor]; ++i) values[i] = values[i - period];
  }

  double exact(int64_t index) const {
    const Window& window = conv_.window;
    const int64_t ins = conv_.in_channels;
    const int64_t outs = conv_.out_channels;
    const auto x = [&](int64_t sample, int64_t pixel, int64_t in) -> double {
      return data(kX)[(sample * window.input_pixels() + pixel) * ins + in];
    };
    const auto y = [&](int64_t sample, int64_t pixel, int64_t out) -> double {
      return data(kY)[(sample * window.output_pixels() + pixel) * outs + out];
    };
    const auto weight = [&](int64_t out, int64_t tap, int64_t in) {
      return data(kWeight)[(out * window.taps() + tap) * ins + in];
    };
    double sum = 0;
    if (result_ == kY) {
      const int64_t sample = index / outs / window.output_pixels();
      window.for_each_source(index / outs % window.output_pixels(), [&](int64_t tap, int64_t source) {
        for (int64_t in = 0; in < ins; ++in) sum += x(sample, source, in) * weight(index % outs, tap, in);
      });
    } else if (result_ == kX) {
      const int64_t sample = index / ins / window.input_pixels();
      window.for_each_reader(index / ins % window.input_pixels(), [&](int64_t tap, int64_t reader) {
        for (int64_t out = 0; out < outs; ++out) sum += y(sample, reader, out) * weight(out, tap, index % ins);
      });
    } else {
      const std::ldiv_t place = std::div(index / ins, window.taps());
      for (int64_t pixel = 0; pixel < window.output_pixels(); ++pixel) {
        window.for_each_source(pixel, [&](int64_t tap, int64_t source) {
          for (int64_t sample = 0; tap == place.rem && sample < conv_.batch; ++sample) {
            sum += x(sample, source, index % ins) * y(sample, pixel, place.quot);
          }
        });
      }
    }
    return sum;
  }

  KernelPtr kernel_;
  Convolution conv_;
  Tensor result_;
  std::array<int64_t, 3> counts_;
  std::array<DeviceMemory, 3> memory_;
  DeviceMemory workspace_;
  Addresses addresses_;
  Random random_{1};
};

// The best of the runs in a tenth of a second, and of two at the least.
void measure(benchmark::State& state, const Factory& make, const Pass& pass, const Convolution& conv) {
  static const double peak = measure_peak();
  Runner runner(make, pass, conv);
  double best = runner.seconds();
  const double error = runner.error();
  if (!(error < 1e-4)) return state.SkipWithError("the result is wrong");
  for (double spent = 0; spent < 0.1;) {
    const double seconds = runner.seconds();
    best = std::min(best, seconds);
    spent += seconds;
  }
  for ([[maybe_unused]] auto iteration : state) state.SetIterationTime(best);
  const double rate = pass.op->flops({}, conv) / best;
  state.counters.insert({{"FLOP", rate}, {"of_peak", rate / peak}, {"error", error}});
}

void register_pass(const Layer& layer, const Pass& pass) {
  std::vector<int64_t> input(layer.rank + 2, layer.size);
  input.front() = layer.batch;
  input.back() = layer.in;
  const Window window =
      Window::over(Shape(input), layer.kernel, layer.stride, layer.kernel % 2 * (layer.kernel / 2), 1);
  const Convolution conv{window, layer.batch, layer.in, layer.out, 1};
  const auto add = [&](const std::string& kernel, bool is_chosen, const Factory& make) {
    const std::string name =
        fmt::format("{}/{}x{} {}-{} k{} s{}/{}/{}{}", layer.model, layer.batch, layer.size, layer.in, layer.out,
                    layer.kernel, layer.stride, pass.name, kernel, is_chosen ? " chosen" : "");
    benchmark::RegisterBenchmark(name.c_str(), measure, make, pass, conv)
        ->UseManualTime()
        ->Iterations(1)
        ->Unit(benchmark::kMillisecond);
  };

  const std::optional<WinogradTile> best = best_winograd_tile({pass.op, conv});
  add("onednn", prefers_onednn({pass.op, conv}), make_onednn_conv);
  add("direct", !best && !prefers_onednn({pass.op, conv}), make_direct_conv);
  if (layer.kernel != 3 || layer.stride != 1) return;
  for (const WinogradTile tile : kWinogradTiles) {
    if (layer.rank < 3 && tile.depth > 1) continue;
    add(fmt::format("winograd {}x{}x{}", tile.depth, tile.side, tile.side), tile == best,
        [tile](const Launch& launch) { return make_winograd_conv(launch, tile); });
  }
}

}  // namespace
}  // namespace traind::cpu

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  for (const auto& layer : traind::cpu::kLayers) {
    for (const auto& pass : traind::cpu::kPasses) traind::cpu::register_pass(layer, pass);
  }
  benchmark::RunSpecifiedBenchmarks();
}
