#include "engine/passes/program.h"

#include <fmt/core.h>

namespace traind {
namespace {

std::string describe_fused(const std::any& attributes) {
  const auto& kernel = std::any_cast<const FusedKernel&>(attributes);
  return fmt::format("{} instructions over {}", kernel.instructions.size(), to_string(kernel.domain));
}

std::string to_string(const std::vector<View>& views) {
  std::string text;
  for (const auto& [buffer, dtype, layout] : views) {
    text += fmt::format(" b{}:{}", buffer, to_string(TensorType{dtype, layout.shape}));
    if (layout != Layout::dense(layout.shape)) text += fmt::format("+{}*{}", layout.offset, to_string(layout.strides));
  }
  return text;
}

}  // namespace

// Made by lowering, so it is never in a graph and needs no shape rule.
const OpDef kFused{.name = "fused", .kind = OpKind::kKernel, .reads_strided = true, .describe = describe_fused};

BufferId Program::add_buffer(Buffer buffer) {
  buffers.push_back(std::move(buffer));
  return static_cast<BufferId>(buffers.size()) - 1;
}

double Launch::flops() const {
  if (op->flops == nullptr) return 0;
  Types types;
  for (const View& input : inputs) types.push_back({input.dtype, input.layout.shape});
  return op->flops(types, attributes);
}

int64_t Launch::bytes() const {
  int64_t total = 0;
  for (const auto* views : {&inputs, &outputs}) {
    for (const View& view : *views) total += view.layout.shape.count() * size_of(view.dtype);
  }
  return total;
}

double Program::flops() const {
  double total = 0;
  for (const Launch& launch : launches) total += launch.flops();
  return total;
}

std::string to_string(const Program& program) {
  std::string text;
  for (const Launch& launch : program.launches) {
    text += fmt::format("{}{} ->{}", launch.op->name, to_string(launch.inputs), to_string(launch.outputs));
    if (launch.op->describe != nullptr) text += fmt::format(" {{{}}}", launch.op->describe(launch.attributes));
    text += launch.label.empty() ? "\n" : fmt::format("  # {}\n", launch.label);
  }
  return text;
}

}  // namespace traind
