#include "engine/backends/gpu/own_kernels.h"

#include <fmt/core.h>

#include <atomic>
#include <future>
#include <map>

#include "base/cores.h"
#include "engine/backends/gpu/target.h"
#include "engine/backends/gpu/unit.h"
#include "engine/tensor/arithmetic.h"

namespace traind::gpu {
namespace {

// The cache holds whole batches, so their size must not depend on the number of cores.
constexpr int64_t kBatchKernels = 24;

struct Batch {
  std::vector<std::string> sources;
  std::string binary;
  bool was_compiled = false;
};

// Rethrows a failure once all threads have stopped.
void for_each_in_parallel(std::vector<Batch>& batches, const std::function<void(Batch&)>& visit) {
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> workers(std::min<int64_t>(usable_cores(), std::ssize(batches)));
  for (std::future<void>& worker : workers) {
    worker = std::async(std::launch::async, [&] {
      for (size_t index = next++; index < batches.size(); index = next++) visit(batches[index]);
    });
  }
  for (std::future<void>& worker : workers) worker.get();
}

class RecipeKernel final : public Kernel {
 public:
  explicit RecipeKernel(Driver& driver) : driver_(driver) {}

  void add(Module::Function function, const Dispatch& dispatch) {
    calls_.push_back({function, dispatch.grid, dispatch.arguments, dispatch.sizes,
                      std::vector<std::byte*>(dispatch.arguments.size())});
  }

  void run(const Addresses& addresses) override {
    for (auto& [function, grid, arguments, sizes, pointers] : calls_) {
      for (size_t i = 0; i < arguments.size(); ++i) pointers[i] = locate(arguments[i], addresses);
      driver_.launch(function, grid, pointers, sizes);
    }
  }

 private:
  struct Call {
    Module::Function function;
    Grid grid;
    std::vector<Argument> arguments;
    std::vector<uint64_t> sizes;
    std::vector<std::byte*> pointers;
  };

  Driver& driver_;
  std::vector<Call> calls_;
};

}  // namespace

std::byte* locate(const Argument& argument, const Addresses& addresses) {
  if (argument.kind == Argument::kWorkspace) return addresses.workspace + argument.byte_offset;
  const auto& views = argument.kind == Argument::kInput ? addresses.inputs : addresses.outputs;
  return views[argument.index] + argument.byte_offset;
}

void OwnKernels::prepare(std::span<const Launch* const> launches) {
  std::vector<Dispatch> dispatches;
  for (const Launch* launch : launches) {
    std::ranges::move(recipe_for(*launch, driver_.info()).dispatches, std::back_inserter(dispatches));
  }
  load(dispatches);
}

void OwnKernels::prepare(std::span<const Recipe* const> recipes) {
  std::vector<Dispatch> dispatches;
  for (const Recipe* recipe : recipes) std::ranges::copy(recipe->dispatches, std::back_inserter(dispatches));
  load(dispatches);
}

std::unique_ptr<Kernel> OwnKernels::make(const Launch& launch) { return make(recipe_for(launch, driver_.info())); }

std::unique_ptr<Kernel> OwnKernels::make(const Recipe& recipe) {
  load(recipe.dispatches);
  auto kernel = std::make_unique<RecipeKernel>(driver_);
  for (const Dispatch& dispatch : recipe.dispatches) kernel->add(functions_.at(entry_name(dispatch.source)), dispatch);
  return kernel;
}

void OwnKernels::load(const std::vector<Dispatch>& dispatches) {
  // Kernels are dealt out in the order of their names, which spreads the slow ones over the batches.
  std::map<std::string, std::string_view> missing;
  for (const Dispatch& dispatch : dispatches) {
    std::string name = entry_name(dispatch.source);
    if (!functions_.contains(name)) missing.emplace(std::move(name), dispatch.source);
  }
  if (missing.empty()) return;
  std::vector<Batch> batches(ceil_div(std::ssize(missing), kBatchKernels));
  for (size_t i = 0; const auto& [name, source] : missing) batches[i++ % batches.size()].sources.emplace_back(source);

  const DeviceInfo& device = driver_.info();
  const std::string key_start = fmt::format("{}\n{}\n{}\n", compiler_.identity(), device.name, device.architecture);
  for_each_in_parallel(batches, [&](Batch& batch) {
    const std::string unit = assemble_unit(batch.sources, device);
    std::optional<std::string> cached = cache_.find(key_start + unit);
    batch.was_compiled = !cached;
    batch.binary = cached ? std::move(*cached) : compiler_.compile(unit, device);
    if (batch.was_compiled) cache_.store(key_start + unit, batch.binary);
  });

  for (const Batch& batch : batches) {
    Module& module = *modules_.emplace_back(driver_.load(batch.binary));
    for (const std::string& source : batch.sources) {
      const std::string name = entry_name(source);
      functions_.emplace(name, module.find(name));
    }
    if (batch.was_compiled) compiled_count_ += std::ssize(batch.sources);
  }
}

}  // namespace traind::gpu
