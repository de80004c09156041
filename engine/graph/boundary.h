#pragma once

// The ops through which data enters and leaves a graph. Their names are unique within it.

#include "engine/graph/graph.h"

namespace traind {

struct Port {
  std::string name;
  TensorType type;
};

extern const OpDef kInput;   // Attributes: Port.
extern const OpDef kState;   // Attributes: Port.
extern const OpDef kOutput;  // Attributes: Port. Input: the value.
extern const OpDef kAssign;  // Inputs: the value, the state.

// Filled by the caller before every run.
Value input(Graph& graph, std::string name, const TensorType& type);

// Lasts from run to run, and is shared by all programs of a job. The value is what it holds when the run starts.
Value state(Graph& graph, std::string name, const TensorType& type);

// Read by the caller after a run.
void output(std::string name, Value value);

// Overwrites `target`, a state value, at this point of the order. No later node may use `target`.
void assign(Value target, Value value);

}  // namespace traind
