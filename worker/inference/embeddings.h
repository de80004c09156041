#pragma once

#include "engine/models/model.h"
#include "engine/runtime/executor.h"
#include "traind/v1/job.pb.h"

namespace traind {

// Gives predictions their embeddings, which are the input of the model's head. If they are not wanted, it does nothing.
class Embeddings {
 public:
  explicit Embeddings(bool are_wanted) : are_wanted_(are_wanted) {}

  // Makes them a further output of a prediction graph. Refuses a model whose head cannot be told, or does not see one
  // vector for each sample.
  void add_to(Graph& graph, const Model& model, int64_t batch);
  // The host memory that one batch of them takes.
  int64_t bytes() const { return batch_ * width_ * int64_t{sizeof(float)}; }

  // Takes those of the last run of the latest such graph.
  void read(const Executor& executor);
  // Call it once for each sample of that run, in order. A prediction that has an error gets none.
  void give_next(v1::Prediction& prediction);

 private:
  bool are_wanted_;
  int64_t batch_ = 0;
  int64_t width_ = 0;
  std::vector<float> values_;
  std::span<const float> unread_;
};

}  // namespace traind
