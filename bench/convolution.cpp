// Our convolution passes beside oneDNN's, weight reorders included. The CPU back end's rule for choosing between them
// comes from this table. Each pair must agree before it is timed.

#include <benchmark/benchmark.h>
#include <fmt/core.h>

#include <cmath>

#include "engine/backends/cpu/backend.h"
#include "engine/backends/cpu/products/convolutions.h"
#include "engine/ops/convolution.h"
#include "engine/tensor/random.h"

namespace traind::cpu {
namespace {

struct Layer {
  int64_t batch, size, in, out, kernel, stride;
};

constexpr auto kLayers = std::to_array<Layer>({
    // resnet18 at 28 px.
    {128, 28, 1, 64, 7, 2},
    {128, 7, 64, 64, 3, 1},
    {128, 4, 128, 128, 3, 1},
    {128, 2, 256, 256, 3, 1},
    {128, 1, 512, 512, 3, 1},
    // resnet50 at 224 px.
    {16, 224, 3, 64, 7, 2},
    {16, 56, 64, 64, 3, 1},
    {16, 56, 64, 256, 1, 1},
    {16, 56, 256, 64, 1, 1},
    {16, 56, 128, 128, 3, 2},
    {16, 28, 512, 1024, 1, 2},
    {16, 14, 256, 256, 3, 1},
    {16, 14, 1024, 256, 1, 1},
    {16, 7, 512, 512, 3, 1},
    // Few samples.
    {4, 28, 128, 128, 3, 1},
    {2, 28, 128, 128, 3, 1},
});

struct Pass {
  const OpDef* op;
  KernelPtr (*own)(const Launch&);
  std::array<Shape (Convolution::*)() const, 3> shapes;  // Of the two inputs and the output.
};

constexpr auto kX = &Convolution::input_shape;
constexpr auto kWeight = &Convolution::weight_shape;
constexpr auto kY = &Convolution::output_shape;
constexpr auto kPasses = std::to_array<Pass>({
    {&kConv, make_gemm_conv, {kX, kWeight, kY}},
    {&kConvInputGradient, make_gemm_conv_input_gradient, {kY, kWeight, kX}},
    {&kConvWeightGradient, make_gemm_conv_weight_gradient, {kX, kY, kWeight}},
});

// A kernel with seeded inputs.
class Runner {
 public:
  Runner(KernelPtr kernel, const Pass& pass, const Convolution& conv) : kernel_(std::move(kernel)) {
    kernel_->prepare();
    const auto backend = make_cpu_backend();
    Random random{1};
    for (const auto shape : pass.shapes) {
      const int64_t count = (conv.*shape)().count();
      memory_.push_back(backend->allocate(count * size_of(DType::kF32)));
      result_ = {reinterpret_cast<float*>(memory_.back().get()), static_cast<size_t>(count)};
      for (float& value : result_) value = static_cast<float>(random.uniform(-1, 1));
    }
    memory_.push_back(backend->allocate(kernel_->workspace_bytes()));
    addresses_ = {{memory_[0].get(), memory_[1].get()}, {memory_[2].get()}, memory_[3].get()};
  }

  std::span<const float> run() {
    kernel_->run(addresses_);
    return result_;
  }

 private:
  KernelPtr kernel_;
  std::vector<DeviceMemory> memory_;
  Addresses addresses_;
  std::span<float> result_;
};

void measure(benchmark::State& state, const Pass& pass, const Layer& layer, bool own) {
  const auto [batch, size, in, out, kernel, stride] = layer;
  const Convolution conv{Window::over({batch, size, size, in}, kernel, stride, kernel / 2, 1), batch, in, out, 1};
  const Launch launch{.op = pass.op, .attributes = conv};
  Runner ours(pass.own(launch), pass, conv);
  Runner theirs(make_onednn_conv(launch), pass, conv);

  const std::span<const float> expected = theirs.run();
  const float bound = 1e-4F * std::ranges::max(expected);
  if (!std::ranges::equal(ours.run(), expected, [&](float a, float b) { return std::abs(a - b) <= bound; })) {
    return state.SkipWithError("the two kernels disagree");
  }
  for ([[maybe_unused]] auto iteration : state) (own ? ours : theirs).run();
  state.counters["FLOP"] = {pass.op->flops({}, conv), benchmark::Counter::kIsIterationInvariantRate};
}

void register_all() {
  for (const Layer& layer : kLayers) {
    for (const Pass& pass : kPasses) {
      for (const bool own : {true, false}) {
        const std::string name =
            fmt::format("{}x{}px {}-{} k{} s{}/{}/{}", layer.batch, layer.size, layer.in, layer.out, layer.kernel,
                        layer.stride, pass.op->name, own ? "own" : "onednn");
        benchmark::RegisterBenchmark(name.c_str(), measure, pass, layer, own)->Unit(benchmark::kMillisecond);
      }
    }
  }
}

}  // namespace
}  // namespace traind::cpu

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  traind::cpu::register_all();
  benchmark::RunSpecifiedBenchmarks();
}
