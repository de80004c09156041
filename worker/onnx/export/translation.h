#pragma once

#include "engine/checkpoint/safetensors.h"
#include "engine/graph/graph.h"
#include "engine/runtime/state.h"
#include "worker/onnx/export/export.h"

namespace traind::onnx {

// Builds a graph for so many samples, which must not affect each other. It reads `state`, and writes none.
using BuildGraph = std::function<Graph(int64_t batch, StateTable& state)>;

// The graph in ONNX's operators, with a dynamic batch and only the `outputs` that are named. Images and volumes have
// their channels first there. `trained` has the state's tensors, and must outlive the result.
Export translate(const std::string& name, const BuildGraph& build, const std::vector<std::string>& outputs,
                 const SafetensorsReader& trained, const Metadata& metadata);

}  // namespace traind::onnx
