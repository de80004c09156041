#include "tests/engine/gpu/checks.h"

#include <gtest/gtest.h>

#include <cmath>

#include "base/environment.h"
#include "engine/backends/reference/backend.h"
#include "engine/conformance/check.h"
#include "engine/conformance/launch_check.h"
#include "engine/tensor/elements.h"

namespace traind::gpu {
namespace {

// By buffer.
std::vector<DType> buffer_types(const Program& program) {
  std::vector<DType> types(program.buffers.size());
  for (const View& view : program.launches[0].inputs) types[view.buffer] = view.dtype;
  for (const View& view : program.launches[0].outputs) types[view.buffer] = view.dtype;
  return types;
}

// Fills every buffer with seeded values, runs the launch and checks its outputs. Gives all of each buffer afterwards.
conformance::Results run_launch(Backend& backend, const Program& program) {
  const Launch& launch = program.launches[0];
  const std::vector<DType> types = buffer_types(program);
  std::vector<DeviceMemory> memory;
  Random random{3};
  for (const Buffer& buffer : program.buffers) {
    const DType dtype = types[memory.size()];
    std::vector<std::byte> bytes(buffer.bytes);
    for (size_t at = 0; at < bytes.size(); at += size_of(dtype)) store_element(dtype, random.uniform(0, 4), &bytes[at]);
    backend.upload(bytes, memory.emplace_back(backend.allocate(buffer.bytes)).get());
  }
  const DeviceMemory workspace = backend.allocate(backend.workspace_bytes(launch) + 1);
  Addresses addresses{.workspace = workspace.get()};
  const auto locate = [&](const View& view) {
    return memory[view.buffer].get() + view.layout.offset * size_of(view.dtype);
  };
  std::ranges::transform(launch.inputs, std::back_inserter(addresses.inputs), locate);
  std::ranges::transform(launch.outputs, std::back_inserter(addresses.outputs), locate);
  const reference::Arrays inputs = conformance::download(backend, launch.inputs, addresses.inputs);
  backend.compile(launch)->run(addresses);
  EXPECT_NO_THROW(conformance::check_launch(launch, inputs,
                                            conformance::download(backend, launch.outputs, addresses.outputs),
                                            reference::Rounding::kAtStores));

  conformance::Results results;
  for (size_t buffer = 0; buffer < memory.size(); ++buffer) {
    std::vector<std::byte> bytes(program.buffers[buffer].bytes);
    backend.download(memory[buffer].get(), bytes);
    std::vector<double>& values = results.emplace_back("b" + std::to_string(buffer), std::vector<double>()).second;
    for (size_t at = 0; at < bytes.size(); at += size_of(types[buffer])) {
      values.push_back(load_element(types[buffer], &bytes[at]));
    }
  }
  return results;
}

// Whole buffers, so that a stray write shows. Two values that agree in fp32 may round to neighbours in 16 bits.
void expect_same_buffer(const std::vector<double>& actual, const std::vector<double>& expected, DType dtype) {
  const double in_fp32 = conformance::kFp32Tolerance * std::ranges::max(expected);  // None is negative.
  const auto agrees = [&](double found, double wanted) {
    const double step = size_of(dtype) == 2 ? 2 * reference::rounding_error(dtype, wanted) : 0;
    return std::abs(found - wanted) <= in_fp32 + step;
  };
  const auto [found, wanted] = std::ranges::mismatch(actual, expected, agrees);
  EXPECT_TRUE(found == actual.end()) << "element " << found - actual.begin() << " is " << *found << ", not " << *wanted;
}

}  // namespace

bool is_slow_run() { return environment_variable("TRAIND_SLOW") == "1"; }

void check_cases(GpuBackend& backend, const std::vector<conformance::Case>& cases, DType precision) {
  std::vector<ProgramPlan> plans;
  for (const conformance::Case& subject : cases) {
    const conformance::Trial trial(subject);
    for (const bool reuse : {false, true}) {
      plans.push_back(make_plan(trial.graph(), backend, {.precision = precision, .reuse_buffers = reuse}));
    }
  }
  backend.compile_ahead(plans);
  const auto reference = make_reference_backend();
  for (const conformance::Case& subject : cases) {
    SCOPED_TRACE(subject.name);
    if (precision == DType::kF32) {
      EXPECT_NO_THROW(check_fp32(subject, backend, *reference));
    } else {
      EXPECT_NO_THROW(check_16_bits(subject, backend, precision, reference::Rounding::kAtStores));
    }
  }
}

void check_launches(GpuBackend& backend, const std::vector<Program>& programs) {
  std::vector<ProgramPlan> plans(programs.size());
  for (size_t i = 0; i < programs.size(); ++i) plans[i].program = programs[i];
  backend.compile_ahead(plans);
  const auto reference = make_reference_backend();
  for (const Program& program : programs) {
    SCOPED_TRACE(to_string(program));
    const conformance::Results expected = run_launch(*reference, program);
    const conformance::Results actual = run_launch(backend, program);
    for (size_t buffer = 0; const DType dtype : buffer_types(program)) {
      SCOPED_TRACE(expected[buffer].first);
      expect_same_buffer(actual[buffer].second, expected[buffer].second, dtype);
      ++buffer;
    }
  }
}

}  // namespace traind::gpu
