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

  v1::Validation evaluate(const v1::EvaluateJobRequest& request, const Caller& caller, const Check& check_wanted);
  void predict(const Source<v1::PredictRequest>& receive, const Caller& caller, const Check& check_wanted,
               const Sink<v1::PredictResponse>& send);
  v1::Profile profile(const v1::ProfileJobRequest& request, const Check& check_wanted);
  // Returns the job's ONNX graph with a checkpoint's weights, as an open file that is already unlinked.
  File export_graph(const v1::Job& job, const std::string& checkpoint, const Check& check_wanted);

 private:
  // A checkpoint that a prediction uses.
  struct Member {
    v1::Job job;
    int32_t step = 0;
    internal::Query query;
    // How often the request names it.
    int32_t weight = 1;
  };

  // Links all that the request's jobs need into the workspace, so that they may be deleted meanwhile. Refuses jobs that
  // cannot be averaged, and tells `answer` the steps.
  std::vector<Member> link_members(const v1::PredictRequest& request, const Workspace& workspace,
                                   v1::PredictResponse& answer);
  // Links the chosen checkpoint into `folder`, and returns its step.
  int32_t link_weights(const v1::Job& job, const std::string& choice, const std::filesystem::path& folder,
                       internal::Query& query);
  // Fills in what `query` needs of the job, but for its data roots: only a query that reads the job's data gets those.
  void describe(const v1::Job& job, internal::Query& query) const;
  void give_data_roots(const v1::Job& job, internal::Query& query) const;
  // Fills in the rest of `query`, which is a part of `task`, and runs that.
  internal::WorkerMessage run(const v1::Job& job, const internal::DaemonMessage& task, internal::Query& query,
                              std::string_view purpose, const Check& check_wanted);
  // Waits for a turn and does `work`, again from its start if one of its workers asks for a restart.
  void with_restarts(const v1::Job& job, std::string_view purpose, const Check& check_wanted,
                     const std::function<void()>& work);
  // `query` has been described, and gets its device here.
  internal::WorkerMessage run_once(const v1::Job& job, const internal::DaemonMessage& task, internal::Query& query,
                                   std::string_view purpose, const Check& check_wanted, PredictionSpool* spool);

  const Components components_;
  Scheduler& scheduler_;
  const Planner& planner_;
  Turns turns_{4};
};

}  // namespace traind
