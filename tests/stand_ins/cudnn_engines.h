#pragma once

// The engines that run a graph of operations. Among them are the kinds that traind must pass over.

#include "tests/stand_ins/cudnn_operations.h"
#include "tests/stand_ins/streams.h"

namespace traind::stand_ins::cudnn {

using Graph = std::vector<Operation>;

// In the order of their speed, fastest first.
enum Engine : int64_t {
  kNondeterministic,
  kGreedy,       // Wants more workspace than the GPU has.
  kDeclining,    // Is suggested, and then cannot be planned.
  kTensorCores,  // Rounds fp32 to TF32, and needs tensors that are aligned to 16 bytes.
  kCompiled,     // Is built for each graph.
  kPlain,
};

struct Configuration {
  Graph graph;
  Engine engine;
};

// Where the tensors are, by their ids.
struct VariantPack {
  std::map<int64_t, void*> pointers;
  void* workspace;
};

// Refuses a graph in which a virtual tensor is read before it is written.
void check_graph(const Graph& graph);

std::vector<Engine> suggest(const Graph& graph, cudnnBackendHeurMode_t mode);
std::vector<cudnnBackendNumericalNote_t> numerical_notes(Engine engine);

// Throws kUnsupported if the engine cannot run the graph after all.
void check_plan(const Configuration& plan);
int64_t workspace_bytes(const Configuration& plan);

// Reads the values that are passed by value now, and the rest when the work runs.
Work work_of(const Configuration& plan, const VariantPack& pack);

}  // namespace traind::stand_ins::cudnn
