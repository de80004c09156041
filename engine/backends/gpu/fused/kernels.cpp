// The kernels that consist of fused passes alone. See kernels/passes.cuh.

#include "engine/backends/gpu/fused/kernels.h"

#include <fmt/core.h>

#include <map>

#include "engine/backends/gpu/fused/pass_code.h"
#include "engine/backends/gpu/occupancy.h"
#include "engine/tensor/arithmetic.h"

namespace traind::gpu {
namespace {

// One kernel as it is written.
struct KernelText {
  // Without `resident_blocks`, the compiler chooses how many registers to use.
  Dispatch dispatch(int64_t blocks, int64_t resident_blocks = 0) && {
    const std::string head = resident_blocks > 0
                                 ? fmt::format("RESIDENT_KERNEL({}, {})", kFusedThreads, resident_blocks)
                                 : fmt::format("KERNEL({})", kFusedThreads);
    if (scratch_floats > 0) body = fmt::format("__shared__ float scratch[{}];\n{}", scratch_floats, body);
    return {fmt::format("using Index = u32;\n{}{}{}({}const Sizes sizes) {{\n{}}}\n", passes, sizes.definition(), head,
                        signature.declarations, body),
            {{static_cast<uint32_t>(blocks), 1, 1}, kFusedThreads},
            std::move(signature.arguments),
            sizes.words()};
  }

  // Defines the pass in the namespace `name`, and makes the variable `name`_pass of it.
  void add(const std::string& name, const PassCode& code, const Compound* compound = nullptr,
           const Step* step = nullptr) {
    passes += code.definition(name);
    body += fmt::format("{0}::Pass {0}_pass{{{1}, {2}}};\n", name, signature.add(code, compound, step),
                        sizes.nest(name + "::Sizes", "of_" + name, code.sizes()));
  }

  std::string workspace_argument() { return ", " + signature.add("float*", {Argument::kWorkspace}); }

  std::string passes;
  Sizes sizes;
  Signature signature;
  int64_t scratch_floats = 0;
  std::string body;
};

// A pass with threads of its own, in a kernel or in a batch.
struct MappedPass {
  MappedPass(const Launch& pass, const DeviceInfo& device) : mapping(pass, device), code(pass, mapping) {
    Sizes& sizes = code.sizes();
    const int64_t columns = mapping.columns.extent();
    sizes.index("row_step", mapping.row_step);
    if (mapping.kind == PassShape::kElementwise) {
      sizes.index("threads", columns * mapping.row_step);
      sizes.radix("columns", columns / mapping.samples);
      if (mapping.samples > 1) sizes.radix("sample_rows", mapping.row_step);
      return;
    }
    const bool is_down = mapping.kind == PassShape::kColumnReduction;
    const int64_t tiles = mapping.blocks() / mapping.parts;
    sizes.index("columns", columns);
    sizes.radix("tiles", tiles);
    sizes.radix("neighbours", is_down ? mapping.block_columns : mapping.block_rows);
    sizes.index("block_columns", mapping.block_columns);
    sizes.index("block_rows", mapping.block_rows);
    scratch_floats = code.scratch_floats(is_down ? kFusedThreads : kFusedThreads / device.lanes);
    if (mapping.parts > 1) workspace_bytes = code.share(tiles, mapping.parts, mapping.block_rows);
  }

  std::string call(std::string_view pass, std::string_view block, std::string_view workspace = "") const {
    if (mapping.kind == PassShape::kElementwise) {
      return fmt::format("fused::run_elementwise<{}, {}>({}, {});\n", kFusedThreads, mapping.samples > 1, pass, block);
    }
    return fmt::format("fused::run_reduction<{}, {}>({}, {}, scratch{});\n", kFusedThreads,
                       mapping.kind == PassShape::kColumnReduction, pass, block, workspace);
  }

  FusedMapping mapping;
  PassCode code;
  int64_t scratch_floats = 0;
  int64_t workspace_bytes = 0;
};

}  // namespace

Recipe fused_recipe(const Launch& launch, const DeviceInfo& device) {
  const MappedPass pass(launch, device);
  const bool is_shared = pass.mapping.parts > 1;
  KernelText kernel{.scratch_floats = pass.scratch_floats};
  kernel.add("only", pass.code);
  kernel.body += pass.call("only_pass", "blockIdx.x", is_shared ? kernel.workspace_argument() : "");
  return {{std::move(kernel).dispatch(pass.mapping.blocks(), is_shared ? pass.mapping.resident_blocks : 0)},
          pass.workspace_bytes};
}

// A row must keep a warp busy, and a block's threads must span it.
bool can_share_rows(const Launch& first, const Launch& second, const DeviceInfo& device) {
  const Shape& domain = first.get<FusedKernel>().domain;
  const PassShape along(first);
  const std::optional<PassShape> across = PassShape::over_channels(second);
  return across && across->samples == 1 && across->rows.extent() > 1 && across->columns.extent() <= kFusedThreads &&
         along.kind == PassShape::kRowReduction && along.nest.result_count * domain.back() == domain.count() &&
         along.rows.extent() >= device.lanes / 4;
}

Recipe fused_rows_recipe(const Launch& launch, const DeviceInfo& device) {
  const Compound& compound = launch.get<Compound>();
  const Step& first = compound.steps[0];
  const Step& second = compound.steps[1];
  const PassShape along(first.launch);
  const PassShape across = PassShape::over_channels(second.launch).value();
  const PassCode first_code(first.launch, along);
  PassCode second_code(second.launch, across);
  const int64_t block_rows = kFusedThreads / across.columns.extent();
  second_code.sizes().radix("columns", across.columns.extent());
  second_code.sizes().index("block_rows", block_rows);

  // With reductions, each block walks many rows so that there are few totals to merge.
  const bool reduces = across.kind != PassShape::kElementwise;
  // The passes take turns, so they share the registers for addresses and arithmetic.
  const int64_t registers = along.registers(first.launch) + across.registers(second.launch) - kPassRegisters;
  const int64_t resident = resident_blocks(kFusedThreads, registers);
  int64_t blocks = ceil_div(across.rows.extent(), kFusedThreads / device.lanes);
  if (reduces) blocks = std::min(blocks, device.multiprocessors * resident);
  const int64_t workspace_bytes = reduces ? second_code.share(1, blocks, block_rows) : 0;

  KernelText kernel{.scratch_floats = std::max<int64_t>(second_code.scratch_floats(kFusedThreads), 1)};
  kernel.add("first", first_code, &compound, &first);
  kernel.add("second", second_code, &compound, &second);
  kernel.body += fmt::format("fused::run_rows<{}>(first_pass, second_pass, scratch{});\n", kFusedThreads,
                             reduces ? kernel.workspace_argument() : "");
  return {{std::move(kernel).dispatch(blocks, reduces ? resident : 0)}, workspace_bytes};
}

std::optional<int64_t> batch_parameter_bytes(const Launch& pass, const DeviceInfo& device) {
  const MappedPass mapped(pass, device);
  if (mapped.mapping.parts > 1) return std::nullopt;
  return (std::ssize(mapped.code.parameters()) + std::ssize(mapped.code.sizes().words()) + 1) * 8;
}

// Each pass has a range of the blocks, and the threads that it would have alone. Passes with one source are a kind,
// whose code is there once.
Recipe fused_batch_recipe(const Launch& launch, const DeviceInfo& device) {
  const Compound& compound = launch.get<Compound>();
  std::map<std::string, std::vector<std::pair<const Step*, MappedPass>>> kinds;
  for (const Step& step : compound.steps) {
    MappedPass pass(step.launch, device);
    kinds[pass.code.definition("") + pass.call("", "")].emplace_back(&step, std::move(pass));
  }

  KernelText kernel;
  int64_t blocks = 0;
  int count = 0;
  for (const auto& [source, members] : kinds) {
    const std::string kind = fmt::format("kind{}", count);
    const MappedPass& example = members.front().second;
    kernel.passes += example.code.definition(kind);
    kernel.scratch_floats = std::max(kernel.scratch_floats, example.scratch_floats);
    std::string choice = fmt::format("{}::Pass pass{{}};\nu32 first = 0;\n", kind);
    std::string end;
    for (const auto& [step, pass] : members) {
      const std::string start = count == 0 ? "0" : fmt::format("sizes.end{}", count - 1);
      choice += fmt::format("{} {{\npass.at = {};\npass.sizes = {};\nfirst = {};\n}}\n",
                            end.empty() ? "" : fmt::format("if (blockIdx.x >= {})", start),
                            kernel.signature.add(pass.code, &compound, step),
                            kernel.sizes.nest(kind + "::Sizes", fmt::format("of{}", count), pass.code.sizes()), start);
      blocks += pass.mapping.blocks();
      end = kernel.sizes.index(fmt::format("end{}", count++), blocks);
    }
    kernel.body += fmt::format("if (blockIdx.x < {}) {{\n{}{}return;\n}}\n", end, choice,
                               example.call("pass", "blockIdx.x - first"));
  }
  return {{std::move(kernel).dispatch(blocks)}};
}

Recipe sequence_recipe(const Compound& compound, std::vector<Recipe> steps) {
  Recipe whole{.workspace_bytes = compound.scratch_bytes};
  for (size_t index = 0; index < steps.size(); ++index) {
    whole.workspace_bytes = std::max(whole.workspace_bytes, compound.scratch_bytes + steps[index].workspace_bytes);
    for (Dispatch& dispatch : steps[index].dispatches) {
      for (Argument& argument : dispatch.arguments) argument = compound.locate(compound.steps[index], argument);
      whole.dispatches.push_back(std::move(dispatch));
    }
  }
  return whole;
}

}  // namespace traind::gpu
