#include "engine/passes/compound.h"

#include <fmt/format.h>

#include <functional>
#include <map>

#include "engine/ops/convolution.h"
#include "engine/ops/matmul.h"
#include "engine/tensor/arithmetic.h"

namespace traind {
namespace {

constexpr int64_t kScratchAlignment = 256;

double total_flops(const Types& /*inputs*/, const std::any& attributes) {
  double total = 0;
  for (const Step& step : std::any_cast<const Compound&>(attributes).steps) total += step.launch.flops();
  return total;
}

// All that a step's kernel depends on, but for its op's description.
std::string details_of(const Step& step) {
  std::string text;
  const auto add_views = [&](const std::vector<View>& views, const std::vector<Argument>& arguments) {
    for (size_t i = 0; const auto& [buffer, dtype, layout] : views) {
      const auto [kind, index, offset] = arguments[i++];
      text += fmt::format("{}.{}+{} {}+{}*{};", static_cast<int>(kind), index, offset,
                          to_string(TensorType{dtype, layout.shape}), layout.offset, to_string(layout.strides));
    }
  };
  add_views(step.launch.inputs, step.inputs);
  add_views(step.launch.outputs, step.outputs);
  if (step.launch.op != &kFused) return text;
  const auto& kernel = step.launch.get<FusedKernel>();
  for (const auto& [op, arguments, input, constant] : kernel.instructions) {
    text += fmt::format("{}({}) {} {};", static_cast<int>(op), fmt::join(arguments, ","), input, constant);
  }
  for (const auto& [source, output, reduction] : kernel.stores) {
    text += fmt::format("{}>{} {};", source, output, static_cast<int>(reduction));
  }
  return text;
}

// Ends in a hash, so that launches with one description can share a kernel.
std::string describe(const std::any& attributes) {
  std::string text;
  std::string details;
  for (const Step& step : std::any_cast<const Compound&>(attributes).steps) {
    const OpDef& op = *step.launch.op;
    text += fmt::format("{}; ", op.describe == nullptr ? std::string(op.name) : op.describe(step.launch.attributes));
    details += details_of(step);
  }
  return fmt::format("{}{:016x}", text, std::hash<std::string>{}(details));
}

constexpr OpDef compound_op(std::string_view name) {
  return {.name = name, .kind = OpKind::kKernel, .reads_strided = true, .flops = total_flops, .describe = describe};
}

const OpDef kFusedMatmul = compound_op("fused_matmul");
const OpDef kFusedConv = compound_op("fused_conv");
const OpDef kFusedConvInputGradient = compound_op("fused_conv_input_gradient");
const OpDef kFusedConvWeightGradient = compound_op("fused_conv_weight_gradient");

bool covers_the_same(const View& a, const View& b) {
  return a == b || (a.buffer == b.buffer && a.dtype == b.dtype && a.layout.offset == b.layout.offset &&
                    a.layout.is_dense() && b.layout.is_dense() && a.layout.shape.count() == b.layout.shape.count());
}

}  // namespace

const OpDef kFusedRows = compound_op("fused_rows");
const OpDef kFusedBatch = compound_op("fused_batch");

const OpDef* fused_product_op(const OpDef& product) {
  if (&product == &kMatmul) return &kFusedMatmul;
  if (&product == &kConv) return &kFusedConv;
  if (&product == &kConvInputGradient) return &kFusedConvInputGradient;
  return &product == &kConvWeightGradient ? &kFusedConvWeightGradient : nullptr;
}

Argument Compound::locate(const Step& step, Argument argument) const {
  Argument start{Argument::kWorkspace, 0, scratch_bytes};
  if (argument.kind == Argument::kInput) start = step.inputs[argument.index];
  if (argument.kind == Argument::kOutput) start = step.outputs[argument.index];
  start.byte_offset += argument.byte_offset;
  return start;
}

const Compound* compound_of(const Launch& launch) { return std::any_cast<Compound>(&launch.attributes); }

Launch make_compound(const OpDef& op, std::vector<Launch> steps, const Program& program,
                     const std::set<BufferId>& hidden) {
  Launch result{.op = &op, .label = steps.front().label};
  Compound compound;
  std::map<BufferId, int64_t> scratch;
  for (const BufferId buffer : hidden) {
    scratch[buffer] = compound.scratch_bytes;
    compound.scratch_bytes += round_up(program.buffers[buffer].bytes, kScratchAlignment);
  }

  const auto place = [&](const View& view, bool is_written) -> Argument {
    if (scratch.contains(view.buffer)) return {Argument::kWorkspace, 0, scratch[view.buffer]};
    const auto written = std::ranges::find_if(result.outputs, std::bind_front(covers_the_same, view));
    const auto output = static_cast<int>(written - result.outputs.begin());
    if (is_written) (written == result.outputs.end() ? result.outputs.emplace_back() : *written) = view;
    if (output < std::ssize(result.outputs)) return {Argument::kOutput, output};
    const auto input = static_cast<int>(std::ranges::find(result.inputs, view) - result.inputs.begin());
    if (input == std::ssize(result.inputs)) result.inputs.push_back(view);
    return {Argument::kInput, input};
  };
  for (Launch& launch : steps) {
    if (launch.op != &kFused) result.label = launch.label;
    launch.workspace.reset();
    Step& step = compound.steps.emplace_back(Step{std::move(launch)});
    for (const View& view : step.launch.inputs) step.inputs.push_back(place(view, false));
    for (const View& view : step.launch.outputs) step.outputs.push_back(place(view, true));
  }
  result.attributes = std::move(compound);
  return result;
}

Launch step_launch(const Launch& launch, const Step& step) {
  Launch result = step.launch;
  const auto rebind = [&](std::vector<View>& views, const std::vector<Argument>& arguments) {
    for (size_t i = 0; const auto& [kind, index, offset] : arguments) {
      const std::vector<View>& whole = kind == Argument::kInput ? launch.inputs : launch.outputs;
      views[i++].buffer = kind == Argument::kWorkspace ? launch.workspace.value() : whole[index].buffer;
    }
  };
  rebind(result.inputs, step.inputs);
  rebind(result.outputs, step.outputs);
  return result;
}

}  // namespace traind
