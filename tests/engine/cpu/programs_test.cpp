// Random fused launches, for what the compiler of tile programs must get right: values that are saved, shared and
// contracted, and outputs that overwrite inputs in any order.

#include <gtest/gtest.h>

#include "engine/backends/cpu/backend.h"
#include "engine/backends/reference/backend.h"
#include "tests/engine/cpu/checks.h"

namespace traind::cpu {
namespace {

constexpr int kFullInputs = 3;
constexpr int kInputs = kFullInputs + 3;

// Every value is a small whole number, so that rounding cannot tip a comparison.
class LaunchMaker {
 public:
  explicit LaunchMaker(uint64_t seed) : random_{seed} {}

  Launch make() && {
    const int64_t rows = 1 + below(40);
    const int64_t columns = std::array{1, 3, 24, 77, 200, 1100}[below(6)];
    kernel_.domain = {rows, columns};
    for (int input = 0; input < kInputs; ++input) {
      const Shape thin = below(4) == 0 ? Shape{rows, 1} : Shape{columns};
      launch_.inputs.push_back(new_view(input < kFullInputs ? kernel_.domain : thin));
      emit({.op = ScalarOp::kLoad, .input = input}, 2);
    }
    zero_ = emit({.op = ScalarOp::kConstant}, 0);
    for (int steps = 1 + below(14); steps > 0; --steps) grow();

    for (int input = 0; input < kFullInputs; ++input) {
      kernel_.stores.push_back({any(), input});
      launch_.outputs.push_back(below(3) == 0 ? new_view(kernel_.domain) : launch_.inputs[input]);
    }
    const Shape result = std::array{Shape{}, Shape{columns}, Shape{rows, 1}}[below(3)];
    for (int reductions = below(3); reductions > 0; --reductions) {
      kernel_.stores.push_back({below(2) == 0 ? any() : apply(ScalarOp::kMultiply, {any(), centred()}),
                                static_cast<int>(launch_.outputs.size()),
                                below(4) == 0 ? Reduction::kMax : Reduction::kSum});
      launch_.outputs.push_back(new_view(result));
    }
    launch_.attributes = kernel_;
    return launch_;
  }

 private:
  int below(int64_t bound) { return static_cast<int>(random_.below(bound)); }
  View new_view(const Shape& shape) { return {buffers_++, DType::kF32, Layout::dense(shape)}; }

  int emit(const Instruction& instruction, double bound) {
    kernel_.instructions.push_back(instruction);
    bounds_.push_back(bound);
    return static_cast<int>(bounds_.size()) - 1;
  }

  int apply(ScalarOp op, const std::vector<int>& arguments) {
    double bound = 1;
    for (const int x : arguments) bound = op == ScalarOp::kMultiply ? bound * bounds_[x] : bound + bounds_[x];
    return emit({op, arguments}, bound);
  }

  int any() {
    const int choice = below(std::ssize(bounds_));
    return bounds_[choice] < 100 ? choice : any();
  }

  int thin() { return kFullInputs + below(kInputs - kFullInputs); }
  int centred() { return apply(ScalarOp::kSubtract, {below(kFullInputs), thin()}); }

  int grow() {
    using enum ScalarOp;
    switch (below(8)) {
      case 0: return apply(kAdd, {apply(kMultiply, {centred(), thin()}), thin()});
      case 1: return apply(kAdd, {any(), apply(kMultiply, {any(), any()})});
      case 2: return apply(kSelect, {apply(kGreater, {apply(kMaximum, {any(), zero_}), zero_}), any(), zero_});
      case 3: return apply(kSelect, {any(), any(), any()});
      case 4: return apply(kCopy, {any()});
      default:
        return apply(std::array{kAdd, kSubtract, kMultiply, kMaximum, kGreater, kEqual}[below(6)], {any(), any()});
    }
  }

  Random random_;
  Launch launch_{.op = &kFused};
  FusedKernel kernel_;
  std::vector<double> bounds_;  // By instruction: of its magnitude.
  BufferId buffers_ = 0;
  int zero_ = 0;
};

conformance::Results run(const Launch& launch, Backend& backend) {
  std::vector<std::vector<float>> buffers(launch.inputs.size() + launch.outputs.size());
  Random random{1};
  const auto address = [&](const View& view) {
    std::vector<float>& buffer = buffers[view.buffer];
    while (std::ssize(buffer) < view.layout.shape.count()) buffer.push_back(static_cast<float>(random.below(5)) - 2);
    return reinterpret_cast<std::byte*>(buffer.data());
  };
  const DeviceMemory workspace = backend.allocate(std::max<int64_t>(1, backend.workspace_bytes(launch)));
  Addresses addresses{.workspace = workspace.get()};
  for (const View& view : launch.inputs) addresses.inputs.push_back(address(view));
  for (const View& view : launch.outputs) addresses.outputs.push_back(address(view));
  backend.compile(launch)->run(addresses);

  conformance::Results results;
  for (const View& view : launch.outputs) {
    results.emplace_back("an output", std::vector<double>(buffers[view.buffer].begin(), buffers[view.buffer].end()));
  }
  return results;
}

TEST(TilePrograms, MatchTheReferenceOnRandomLaunches) {
  for (uint64_t seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    const Launch launch = LaunchMaker(seed).make();
    const conformance::Results expected = run(launch, *make_reference_backend());
    on_each_instruction_set([&] {
      EXPECT_NO_THROW(conformance::compare(run(launch, *make_cpu_backend()), expected, conformance::kFp32Tolerance));
    });
  }
}

}  // namespace
}  // namespace traind::cpu
