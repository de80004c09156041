#include "engine/backends/gpu/steps.h"

#include "engine/backends/gpu/own_kernels.h"

namespace traind::gpu {
namespace {

class StepsKernel final : public Kernel {
 public:
  StepsKernel(Compound compound, std::vector<std::shared_ptr<Kernel>> kernels)
      : compound_(std::move(compound)), kernels_(std::move(kernels)) {}

  void run(const Addresses& addresses) override {
    for (size_t i = 0; const Step& step : compound_.steps)
      kernels_[i++]->run(step_addresses(compound_, step, addresses));
  }

 private:
  Compound compound_;
  std::vector<std::shared_ptr<Kernel>> kernels_;
};

}  // namespace

Addresses step_addresses(const Compound& compound, const Step& step, const Addresses& whole) {
  Addresses own{.workspace = whole.workspace + compound.scratch_bytes};
  for (const Argument& argument : step.inputs) own.inputs.push_back(locate(argument, whole));
  for (const Argument& argument : step.outputs) own.outputs.push_back(locate(argument, whole));
  return own;
}

std::unique_ptr<Kernel> make_steps_kernel(const Compound& compound, std::vector<std::shared_ptr<Kernel>> kernels) {
  return std::make_unique<StepsKernel>(compound, std::move(kernels));
}

}  // namespace traind::gpu
