#include "tests/stand_ins/cudnn_engines.h"

#include <algorithm>
#include <set>

#include "engine/tensor/arithmetic.h"
#include "tests/stand_ins/settings.h"

namespace traind::stand_ins::cudnn {
namespace {

bool is_convolution(const Graph& graph) { return graph.size() == 1 && graph[0].is_convolution; }

void for_each_bound(const Graph& graph, const std::function<void(const Operand& operand, bool is_written)>& visit) {
  for (const Operation& operation : graph) {
    for (const Operand& input : operation.inputs) {
      if (!input.is_virtual) visit(input, false);
    }
    for (const Operand& output : operation.outputs) {
      if (!output.is_virtual) visit(output, true);
    }
  }
}

bool is_aligned(const void* pointer, int64_t alignment) {
  return reinterpret_cast<uintptr_t>(pointer) % alignment == 0;
}

// `held` starts with the tensors that are passed by value, and gains the virtual ones.
void interpret(const Configuration& plan, const VariantPack& pack, std::map<int64_t, Values> held,
               const std::string& fault) {
  for (const Operation& operation : plan.graph) {
    std::vector<Values> inputs;
    for (const Operand& input : operation.inputs) {
      inputs.push_back(held.contains(input.id) ? held[input.id] : input.load(pack.pointers.at(input.id)));
      if (plan.engine == kTensorCores && operation.is_convolution && input.dtype == DType::kF32)
        round_to_tf32(inputs.back());
    }
    std::vector<Values> outputs;
    outputs.reserve(operation.outputs.size());
    for (const Operand& output : operation.outputs) outputs.emplace_back(output.count());
    operation.compute(inputs, outputs);
    if (plan.engine == kNondeterministic) jitter(outputs[0]);
    spoil(fault, inputs[0], outputs[0]);
    for (size_t index = 0; const Operand& output : operation.outputs) {
      if (output.is_virtual) {
        held[output.id] = std::move(outputs[index++]);
      } else {
        output.store(outputs[index++], pack.pointers.at(output.id));
      }
    }
  }
}

}  // namespace

void check_graph(const Graph& graph) {
  std::set<int64_t> written;
  for (const Operation& operation : graph) {
    for (const Operand& input : operation.inputs) {
      require(!input.is_virtual || written.contains(input.id), "nothing writes virtual tensor {}", input.id);
    }
    for (const Operand& output : operation.outputs) {
      require(written.insert(output.id).second, "tensor {} is written twice", output.id);
    }
  }
}

std::vector<Engine> suggest(const Graph& graph, cudnnBackendHeurMode_t mode) {
  if (!is_convolution(graph))
    return mode == CUDNN_HEUR_MODE_FALLBACK ? std::vector<Engine>{} : std::vector{kNondeterministic, kTensorCores};
  if (mode == CUDNN_HEUR_MODE_FALLBACK) return {kPlain};
  return {kNondeterministic, kGreedy, kDeclining, kTensorCores, kCompiled};
}

std::vector<cudnnBackendNumericalNote_t> numerical_notes(Engine engine) {
  if (engine == kNondeterministic) return {CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC};
  if (engine == kTensorCores) return {CUDNN_NUMERICAL_NOTE_TENSOR_CORE};
  return {};
}

void check_plan(const Configuration& plan) {
  bool can = plan.engine != kDeclining && (is_convolution(plan.graph) || plan.graph[0].inputs[0].dtype != DType::kF32);
  for_each_bound(plan.graph, [&](const Operand& operand, bool /*is_written*/) {
    if (plan.engine == kTensorCores && operand.alignment % 16 != 0) can = false;
  });
  if (!can) throw Failure(Cause::kUnsupported, "the engine declines this graph");
}

int64_t workspace_bytes(const Configuration& plan) {
  if (plan.engine == kGreedy) return int64_t{1} << 40;
  if (plan.engine == kPlain) return 0;
  int64_t scores = 0;  // Attention's gradient keeps them, in whole tiles of 16-bit values.
  for (const Operation& operation : plan.graph) {
    const Extents& shape = operation.outputs[0].extents;
    if (!operation.outputs[0].is_virtual) continue;
    scores = std::max(scores, shape[0] * shape[1] * round_up(shape[2], 128) * round_up(shape[3], 128) * 2);
  }
  return (64 << 10) + scores;
}

Work work_of(const Configuration& plan, const VariantPack& pack) {
  const std::string name = fmt::format("cudnn:{}", static_cast<int>(plan.engine));
  const int64_t scratch = workspace_bytes(plan);
  Work work{.name = name, .seconds = time_setting("library_us", 1e-6 * static_cast<double>(1 + plan.engine))};
  std::map<int64_t, Values> by_value;
  for_each_bound(plan.graph, [&](const Operand& operand, bool is_written) {
    require(pack.pointers.contains(operand.id), "the variant pack lacks tensor {}", operand.id);
    const void* const pointer = pack.pointers.at(operand.id);
    if (operand.is_by_value) {
      by_value[operand.id] = operand.load(pointer);
      return;
    }
    require(is_aligned(pointer, operand.alignment), "tensor {} is not aligned as its descriptor says", operand.id);
    work.accesses.push_back({pointer, operand.bytes(), is_written});
  });
  if (scratch > 0) {
    require(is_aligned(pack.workspace, 16), "the workspace is not aligned to 16 bytes");
    const auto* const begin = static_cast<const std::byte*>(pack.workspace);
    for (const Access& access : work.accesses) {
      const auto* const tensor = static_cast<const std::byte*>(access.start);
      require(tensor >= begin + scratch || tensor + access.bytes <= begin, "the workspace overlaps a tensor");
    }
    work.accesses.push_back({pack.workspace, scratch, true});
  }
  const std::string fault = next_fault(name);
  if (fault != "hang") suffer(fault);
  work.run = [=] {
    suffer(fault);
    scribble(pack.workspace, scratch);
    interpret(plan, pack, by_value, fault);
  };
  return work;
}

}  // namespace traind::stand_ins::cudnn
