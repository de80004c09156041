#include "engine/backends/gpu/graph_trial.h"

#include "engine/backends/gpu/sizes.h"

namespace traind::gpu {
namespace {

// Runtimes submit a long graph in batches, and faults have been reported that take 200 kernels to show.
constexpr int kChainKernels = 256;

// A chain's kernel number i sets value i + 1 to value i plus i + 1.
using Values = std::array<int32_t, kChainKernels + 1>;

Recipe chain_recipe(const DeviceInfo& device) {
  Recipe recipe;
  for (int64_t link = 0; link < kChainKernels; ++link) {
    Sizes sizes;
    const std::string term = sizes.index("term", link + 1);
    const int64_t offset = link * int64_t{sizeof(int32_t)};
    recipe.dispatches.push_back(
        {.source = fmt::format("using Index = i32;\n{}KERNEL(kLanes)(const i32* x, i32* y, const Sizes sizes) {{\n"
                               "  if (threadIdx.x == 0) *y = *x + {};\n}}\n",
                               sizes.definition(), term),
         .grid = {.threads = static_cast<uint32_t>(device.lanes)},
         .arguments = {{Argument::kWorkspace, 0, offset}, {Argument::kWorkspace, 0, offset + int64_t{sizeof(int32_t)}}},
         .sizes = sizes.words()});
  }
  return recipe;
}

Values chain_from(int32_t first) {
  Values values{first};
  for (int link = 0; link < kChainKernels; ++link) values[link + 1] = values[link] + link + 1;
  return values;
}

}  // namespace

void try_graphs(Driver& driver, OwnKernels& kernels, Transfers& transfers) {
  std::array<Values, 2> expected{};
  const std::unique_ptr<Kernel> chain = kernels.make(chain_recipe(driver.info()));
  const DeviceMemory memory = driver.allocate(sizeof expected);
  const auto upload = [&] { transfers.upload(std::as_bytes(std::span(expected)), memory.get()); };
  const auto expect = [&](std::string_view fault) {
    std::array<Values, 2> found{};
    transfers.download(memory.get(), std::as_writable_bytes(std::span(found)));
    if (found != expected) fail(ErrorCode::kUnimplemented, "in a trial, {}; update the GPU's runtime", fault);
  };

  // Two graphs share the kernel, as a job's programs do.
  upload();
  std::array<std::unique_ptr<CapturedGraph>, 2> graphs;
  for (size_t index = 0; index < graphs.size(); ++index) {
    graphs[index] = driver.capture([&] { chain->run({.workspace = memory.get() + index * sizeof(Values)}); });
  }
  expect("kernels ran while they were being captured");

  for (int32_t round = 1; round <= 4; ++round) {
    Values& values = expected[round % 2];
    values = {1000 * round};
    upload();
    graphs[round % 2]->replay();
    values = chain_from(values[0]);
    expect("a graph gave another result than its kernels should");
  }
}

}  // namespace traind::gpu
