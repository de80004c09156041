// Counts the kernels of a bf16 training step on an H100 and the bytes that they move. It needs no GPU.
//
// The floor is a step in which all fused work is free, as if it were folded into the layers: one kernel for each
// convolution, matmul, attention and pooling, moving only its operands, and one for the optimiser, which reads each
// gradient and reads and writes the state once.

#include <fmt/core.h>

#include <map>
#include <set>

#include "engine/backends/gpu/known_devices.h"
#include "engine/backends/gpu/target.h"
#include "engine/training/steps.h"

namespace traind::gpu {
namespace {

constexpr int64_t kSmallBytes = 1 << 20;  // Moving less takes less time than starting a kernel.

struct Tally {
  void add(int64_t more_kernels, int64_t more_bytes) {
    kernels += more_kernels;
    bytes += more_bytes;
  }
  double gigabytes() const { return static_cast<double>(bytes) / 1e9; }

  int64_t kernels = 0;
  int64_t bytes = 0;
  const Launch* example = nullptr;
};

// With the GPU kit's batches and optimisers.
Graph step_of(const Model& model, StateTable& table) {
  const int64_t size = model.default_size;
  const bool is_vit = model.name.starts_with("vit");
  const int64_t batch = is_vit || model.name.starts_with("densenet") ? 128 : 256;
  StepConfig config = default_step(model, {.num_classes = 1000}, {DType::kU8, {batch, size, size, 3}});
  if (model.segments) {
    config = default_step(model, {.num_classes = 3}, {DType::kF32, {2, size, size, size, 1}});
  }
  config.precision = DType::kBF16;
  return training_graph(config, is_vit ? OptimizerOptions{AdamW{}} : OptimizerOptions{}, {.lr = 0.1}, table);
}

void print_fused(const std::map<std::string, Tally>& by_source) {
  for (const auto& [source, tally] : by_source) {
    const Launch& launch = *tally.example;
    const auto& kernel = launch.get<FusedKernel>();
    const auto count_large = [&](const std::vector<View>& views) {
      return std::ranges::count(views, kernel.domain, [](const View& view) { return view.layout.shape; });
    };
    fmt::print(
        "  {:>6.2f} GB in {:>4} kernels like {}: {} instructions over {} that read {} and write {} such tensors\n",
        tally.gigabytes(), tally.kernels, launch.label, kernel.instructions.size(), to_string(kernel.domain),
        count_large(launch.inputs), count_large(launch.outputs));
  }
}

void report(const Model& model, bool lists_fused) {
  const DeviceInfo& device = find_known_device("h100").info;
  StateTable table;
  const ProgramPlan plan = make_plan(step_of(model, table), *make_target(device), {DType::kBF16});

  Tally all;
  Tally small;
  Tally floor{1, 2 * table.bytes() + table.parameter_count() * size_of(DType::kBF16)};
  std::set<std::string> sources;
  std::map<std::string, Tally> by_source;
  for (const Launch& launch : plan.program.launches) {
    const Recipe recipe = recipe_for(launch, device);
    for (const Dispatch& dispatch : recipe.dispatches) sources.insert(dispatch.source);
    if (launch.op != &kFused) {
      all.add(1, launch.bytes());  // As a library runs it.
      floor.add(1, launch.bytes());
      continue;
    }
    const int64_t kernels = std::ssize(recipe.dispatches);
    all.add(kernels, launch.bytes());
    small.add(launch.bytes() < kSmallBytes ? kernels : kernels - 1, 0);
    Tally& alike = by_source[recipe.dispatches.front().source];
    alike.add(kernels, launch.bytes());
    alike.example = &launch;
  }
  fmt::print("{:<24}{:>8}{:>8}{:>8}{:>9.1f}{:>9.1f}{:>9}\n", model.name, all.kernels, small.kernels, floor.kernels,
             all.gigabytes(), floor.gigabytes(), sources.size());
  if (lists_fused) print_fused(by_source);
}

}  // namespace
}  // namespace traind::gpu

int main(int argc, char** argv) {
  std::vector<std::string> models(argv + 1, argv + argc);
  const bool lists_fused = std::erase(models, "--fused") > 0;
  if (models.empty()) models = {"resnet50", "efficientnet_b0", "densenet121", "vit_base_patch16_224", "unet3d"};
  fmt::print("{:<24}{:>8}{:>8}{:>8}{:>9}{:>9}{:>9}\n", "model", "kernels", "small", "floor", "GB", "floor", "sources");
  for (const std::string& name : models) traind::gpu::report(traind::find_model(name), lists_fused);
}
