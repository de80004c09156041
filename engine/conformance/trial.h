#pragma once

#include "engine/conformance/case.h"
#include "engine/runtime/backend.h"

namespace traind::conformance {

// By name: "result", then "gradient N" for each floating-point input N.
using Results = std::vector<std::pair<std::string, std::vector<double>>>;

// A case with its backward pass. What is differentiated is the sum of the result times seeded weights.
class Trial {
 public:
  using Inspector = std::function<void(const Launch&, const Addresses&)>;

  explicit Trial(const Case& subject, DType dtype = DType::kF32);
  Trial(const Trial&) = delete;

  const Graph& graph() const { return graph_; }

  // The inputs that run() feeds. The last one holds the seeded weights of the sum.
  std::vector<Builder::Input>& inputs() { return inputs_; }

  // The arena starts as NaNs, so reading what was not written shows. With guard bytes and no reuse of buffers, a write
  // outside the buffers throws. After the run, `inspect` is called for each launch, while the memory is still there.
  Results run(Backend& backend, const PlanOptions& options = {}, const Inspector& inspect = {}) const;

 private:
  Graph graph_;
  std::vector<Builder::Input> inputs_;
  std::vector<std::pair<std::string, TensorType>> outputs_;
};

}  // namespace traind::conformance
