#include "engine/ops/pooling.h"

#include "embedded/pooling.h"
#include "engine/backends/gpu/layers/families.h"
#include "engine/backends/gpu/layers/source.h"
#include "engine/tensor/arithmetic.h"

namespace traind::gpu {

Recipe pooling_recipe(const Launch& launch, const DeviceInfo& device) {
  constexpr int kThreads = 256;
  constexpr int64_t kBlocksPerMultiprocessor = 64;
  const auto& window = launch.get<Window>();
  const Shape& result = launch.outputs[0].layout.shape;
  const bool is_max = launch.op == &kMaxPool || launch.op == &kMaxPoolGradient;
  const bool is_gradient = launch.op == &kMaxPoolGradient || launch.op == &kAveragePoolGradient;
  const int vector = channel_vector(launch, result.back());

  Source source(launch);
  source.window(window).box("Readers",
                            box_of(window, [](const WindowAxis& a) { return ceil_div(a.kernel, a.stride); }));
  source.index("items", result.count() / vector).radix("vectors", result.back() / vector);
  source.number("kVector", vector).number("kThreads", kThreads);
  source.flag("kIsMax", is_max).flag("kIsGradient", is_gradient).code(embedded::pooling);

  // Average pooling never follows this pointer.
  const Argument winners = !is_max ? input(0) : is_gradient ? input(1) : output(1);
  const int64_t blocks =
      std::min(ceil_div(result.count() / vector, kThreads), kBlocksPerMultiprocessor * device.multiprocessors);
  return {{source.dispatch(blocks, kThreads, {input(0), output(0), winners})}};
}

}  // namespace traind::gpu
