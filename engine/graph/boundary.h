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

// Declares an input, which the caller fills before every run.
Value input(Graph& graph, std::string name, const TensorType& type);

// Declares a tensor that lasts between runs and is shared by a job's programs. Returns its value at the start of a run.
Value state(Graph& graph, std::string name, const TensorType& type);

// Declares an output, which the caller reads after a run.
void output(std::string name, Value value);

// Overwrites `target`, a state value, at this point of the order. No later node may use `target`.
void assign(Value target, Value value);

}  // namespace traind
