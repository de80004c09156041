#pragma once

#include <functional>

#include "server/scheduler/scheduler.h"
#include "server/service/caller.h"
#include "server/service/planner.h"
#include "server/service/prediction_spool.h"

namespace traind {

// Runs queries: evaluations, predictions, profiles and exports, each in a worker of its own. The worker reserves its
// memory with the scheduler, so it runs beside jobs without taking their slots or their memory. Thread-safe.
// `check_wanted` is called several times a second, and ends the work by throwing.
class Queries {
 public:
  using Check = std::function<void()>;

  Queries(const Components& components, Scheduler& scheduler, const Planner& planner)
      : components_(components), scheduler_(scheduler), planner_(planner) {}

  v1::Validation evaluate(const v1::EvaluateJobRequest& request, const Check& check_wanted);
  void predict(const Source<v1::PredictRequest>& receive, const Check& check_wanted,
               const Sink<v1::PredictResponse>& send);
  v1::Profile profile(const v1::ProfileJobRequest& request, const Check& check_wanted);
  // Returns the job's ONNX graph with a checkpoint's weights, as an open file that is already unlinked.
  File export_graph(const v1::Job& job, const std::string& checkpoint, const Check& check_wanted);

 private:
  // Links the chosen checkpoint into the workspace, and returns its step.
  int32_t link_weights(const v1::Job& job, const std::string& choice, const Workspace& workspace,
                       internal::Query& query);
  // Fills in the rest of `query`, which is a part of `task`, and runs that.
  // A worker that asks for a restart gets one, and what it had put into `spool` is dropped.
  internal::WorkerMessage run(const v1::Job& job, const internal::DaemonMessage& task, internal::Query& query,
                              std::string_view purpose, const Check& check_wanted, PredictionSpool* spool = nullptr);
  internal::WorkerMessage run_once(const v1::Job& job, const internal::DaemonMessage& task, internal::Query& query,
                                   std::string_view purpose, const Check& check_wanted, PredictionSpool* spool);

  const Components components_;
  Scheduler& scheduler_;
  const Planner& planner_;
  Turns turns_{4};
};

}  // namespace traind
