// A 16-bit plan beside the fp32 one, from end to end. Each element may differ by a few times what rounding the layers'
// operands and results does to that very element, which is measured by adding noise of that size to fp32 runs.

#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "engine/backends/reference/backend.h"
#include "engine/conformance/check.h"
#include "engine/runtime/host_backend.h"

namespace traind::conformance {
namespace {

constexpr double kNoise = 0x1p-12;  // Its deviation, as a share of each value.

// The reference, with noise on the tensors that a convolution or the like would take and give in 16 bits.
class NoisyBackend final : public HostBackend {
 public:
  int64_t workspace_bytes(const Launch& /*launch*/) const override { return 0; }

  std::unique_ptr<Kernel> compile(const Launch& launch) override {
    if (launch.op == &kFused) return reference_->compile(launch);
    if (const std::optional<int> wide = launch.op->fp32_output) always_fp32_.insert(launch.outputs[*wide].buffer);
    return std::make_unique<NoisyKernel>(*this, launch);
  }

 private:
  class NoisyKernel final : public Kernel {
   public:
    NoisyKernel(NoisyBackend& backend, Launch launch) : backend_(backend), launch_(std::move(launch)) {}

    void run(const Addresses& addresses) override {
      backend_.add_noise(launch_.inputs, addresses.inputs);
      backend_.reference_->compile(launch_)->run(addresses);
      backend_.add_noise(launch_.outputs, addresses.outputs);
    }

   private:
    NoisyBackend& backend_;
    Launch launch_;
  };

  void add_noise(const std::vector<View>& views, const std::vector<std::byte*>& addresses) {
    for (size_t index = 0; const auto& [buffer, dtype, layout] : views) {
      auto* const values = reinterpret_cast<float*>(addresses[index++]);
      if (dtype != DType::kF32 || always_fp32_.contains(buffer)) continue;
      for (int64_t i = 0; i < layout.shape.count(); ++i) {
        values[reference::offset_of(i, layout.shape, layout.strides)] *=
            static_cast<float>(1 + kNoise * random_.normal());
      }
    }
  }

  std::unique_ptr<Backend> reference_ = make_reference_backend();
  std::set<BufferId> always_fp32_;
  Random random_{7};
};

// The rms change of each element, for each unit of relative noise.
Results sensitivities(const Trial& trial, const Results& exact) {
  constexpr int kRuns = 16;
  Results sums = exact;
  for (auto& [name, values] : sums) std::ranges::fill(values, 0);
  NoisyBackend backend;
  for (int run = 0; run < kRuns; ++run) {
    for (size_t index = 0; const auto& [name, values] : trial.run(backend)) {
      for (size_t i = 0; i < values.size(); ++i) {
        sums[index].second[i] += std::pow(values[i] - exact[index].second[i], 2);
      }
      ++index;
    }
  }
  for (auto& [name, values] : sums) {
    for (double& value : values) value = std::sqrt(value / kRuns) / kNoise;
  }
  return sums;
}

TEST(MixedPrecision, EachElementStaysAsCloseToFp32AsRoundingAllows) {
  // A rounding error's deviation is under 0.58 of its limit, so this is over eight deviations.
  constexpr double kRoundings = 5;
  const auto backend = make_reference_backend();
  for (const Case& subject : layer_cases()) {
    const Trial trial(subject);
    const Results exact = trial.run(*backend);
    const Results sensitivity = sensitivities(trial, exact);
    for (const DType precision : {DType::kBF16, DType::kF16}) {
      const double unit = reference::rounding_error(precision, 1);
      const double underflow = reference::rounding_error(precision, 0);
      for (size_t index = 0; const auto& [name, found] : trial.run(*backend, {.precision = precision})) {
        const std::vector<double>& wanted = exact[index].second;
        for (size_t i = 0; i < found.size(); ++i) {
          ASSERT_NEAR(found[i], wanted[i], kRoundings * (unit * sensitivity[index].second[i] + underflow))
              << subject.name << " in " << to_string(precision) << ": element " << i << " of " << name;
        }
        ++index;
      }
    }
  }
}

}  // namespace
}  // namespace traind::conformance
