// Opens a file, and builds its graph for evaluation and for training. It takes an input of any shape, so that ONNX's
// own test cases reach each operator. Then it is made a model, as a job does.

#include "engine/graph/boundary.h"
#include "tests/fuzz/fuzzer.h"
#include "worker/onnx/graph_model.h"
#include "worker/onnx/importer.h"

namespace traind::onnx {
namespace {

void build(const Module& module, Mode mode) {
  Graph graph;
  StateTable state;
  Network network{graph, state, mode};
  Tensors inputs;
  for (const Input& port : module.inputs) {
    Shape shape;
    for (const int64_t extent : port.shape) shape.push_back(extent > 0 ? extent : 4);
    inputs.push_back(
        Tensor::stored_as(input(graph, port.name, {DType::kF32, shape}), natural_order(shape.rank()), port.element));
  }
  const int64_t batch = inputs.empty() || inputs[0].rank() == 0 ? 1 : inputs[0].shape()[0];
  network.sample_keys = input(graph, "keys", {DType::kF32, {batch}});
  Importer(module, network).run(inputs);
}

}  // namespace
}  // namespace traind::onnx

void traind::fuzz::parse(std::string_view input) {
  file_of("net.onnx", input);
  const auto graph =
      about("net.onnx", [] { return onnx::UserGraph::open(DataRoots({folder()}), folder() / "net.onnx"); });
  for (const Mode mode : {Mode::kEvaluation, Mode::kTraining}) onnx::build(graph.module(), mode);
  onnx::model_of(graph, "net", {8});
}
