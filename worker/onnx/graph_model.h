#pragma once

#include "engine/models/model.h"
#include "worker/onnx/user_graph.h"

namespace traind::onnx {

// The graph as a model. One that takes a single batch of floats and has no loss gets `forward`, and any other a
// signature. Refuses a graph whose inputs or output are of no kind that a job trains. If a graph with `forward` does
// not declare its output's shape, it is tried on one batch, with `extents` where it leaves the size open; they may be
// empty.
Model model_of(const UserGraph& graph, const std::string& name, const std::vector<int64_t>& extents);

}  // namespace traind::onnx
