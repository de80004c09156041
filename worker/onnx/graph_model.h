#pragma once

#include "engine/models/model.h"
#include "worker/onnx/user_graph.h"

namespace traind::onnx {

// The graph as a model that takes the engine's samples and gives its logits. Refuses a graph whose input or output is
// of no kind that a job trains. If the file does not declare its output's shape, the graph is tried on one batch, with
// `extents` where it leaves the size open; they may be empty.
Model model_of(const UserGraph& graph, const std::string& name, const std::vector<int64_t>& extents);

}  // namespace traind::onnx
