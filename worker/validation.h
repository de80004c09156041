#pragma once

#include <functional>
#include <optional>
#include <string>

#include "engine/runtime/executor.h"
#include "traind/internal/manifest.pb.h"
#include "worker/spec/recipe.h"

namespace traind {

// A batch whose results have not been read yet.
struct QueuedBatch {
  Ticket ticket;
  int64_t count;
};

// Writes the batch's samples and targets, and starts a run.
QueuedBatch queue_batch(Executor& executor, const Batch& batch);

// Runs a phase's evaluation program over its validation set.
class Validator {
 public:
  Validator(const Phase& phase, const ProgramPlan& plan, State& state, Arena& arena);

  // One pass, which gives the loss, the scores and the count. `on_batch` sees each batch before it is run.
  v1::Validation run(const std::function<void(const Batch&)>& on_batch);
  double wait_seconds() const { return loader_.wait_seconds(); }

 private:
  Loader loader_;
  Executor executor_;
  int64_t batches_;
  std::vector<float> losses_;
  // Empty without labels.
  std::vector<float> ranks_;
};

// Whether the end of this epoch, counted from 1, calls for a validation.
bool validates_after(const v1::ValidationSpec& spec, int64_t epoch);

// Counts `result` in the cursor. Returns whether it is the best so far; the earlier one wins a tie.
bool track_best(const v1::ValidationSpec& spec, const v1::Validation& result, internal::Cursor& cursor);

// Why training ends here, if the target is reached or the patience is spent.
std::optional<std::string> reason_to_stop(const v1::ValidationSpec& spec, const internal::Cursor& cursor);

}  // namespace traind
