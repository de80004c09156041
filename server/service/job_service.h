#pragma once

#include <atomic>
#include <chrono>
#include <functional>

#include "server/scheduler/scheduler.h"
#include "server/service/caller.h"
#include "server/service/job_rights.h"
#include "server/service/planner.h"
#include "server/service/queries.h"
#include "server/service/quota.h"
#include "server/service/references.h"
#include "server/service/tokens.h"
#include "server/uploads/upload_store.h"
#include "traind/v1/job_service.pb.h"

namespace traind {

// The use cases of job_service.proto, for any transport. Thread-safe. Failures are thrown as Error.
// A transport takes each call through the Gate, on a thread that may block.
class JobService {
 public:
  // The most streams at one time, and the most calls that wait for a worker. Other calls are short, and not counted.
  static constexpr int kMaxLongCalls = 256;

  struct Options {
    // The daemon's own token.
    std::string token;
    int32_t member_max_priority = 0;
    size_t max_queued_jobs = 0;
    // The longest that a watch or a followed log stays without a message.
    std::chrono::milliseconds keepalive{};
  };

  JobService(const Components& components, Scheduler& scheduler, Planner& planner, const Options& options)
      : components_(components),
        keepalive_(options.keepalive),
        tokens_(components.store, options.token),
        rights_(components.store, options.member_max_priority, options.max_queued_jobs),
        scheduler_(scheduler),
        planner_(planner),
        queries_(components, scheduler, planner),
        uploads_(components.folder, components.store) {}

  v1::Job submit(const v1::SubmitJobRequest& request, const Caller& caller);
  v1::Grid submit_grid(const v1::SubmitGridRequest& request, const Caller& caller);
  v1::Plan plan(const v1::PlanJobRequest& request, const Caller& caller);
  v1::Job get(const v1::GetJobRequest& request) const;
  v1::ListJobsResponse list(const v1::ListJobsRequest& request) const;
  v1::Comparison compare(const v1::CompareJobsRequest& request) const;
  void watch(const v1::WatchJobRequest& request, const Caller& caller, const Sink<v1::Job>& send);
  v1::Job pause(const v1::PauseJobRequest& request, const Caller& caller);
  v1::Job resume(const v1::ResumeJobRequest& request, const Caller& caller);
  v1::Job cancel(const v1::CancelJobRequest& request, const Caller& caller);
  v1::DeleteJobResponse remove(const v1::DeleteJobRequest& request);
  v1::History history(const v1::GetHistoryRequest& request) const;
  void stream_logs(const v1::StreamLogsRequest& request, const Caller& caller, const Sink<v1::Chunk>& send);
  v1::ListCheckpointsResponse list_checkpoints(const v1::ListCheckpointsRequest& request) const;
  void export_weights(const v1::ExportWeightsRequest& request, const Caller& caller, const Sink<v1::Chunk>& send);
  v1::Validation evaluate(const v1::EvaluateJobRequest& request, const Caller& caller);
  void predict(const Source<v1::PredictRequest>& receive, const Caller& caller, const Sink<v1::PredictResponse>& send);
  v1::Profile profile(const v1::ProfileJobRequest& request, const Caller& caller);
  v1::Identity who_am_i(const v1::WhoAmIRequest& request, const Caller& caller) const;
  v1::ListEventsResponse list_events(const v1::ListEventsRequest& request, const Caller& caller) const;
  Tokens& tokens() { return tokens_; }
  v1::ListDevicesResponse list_devices(const v1::ListDevicesRequest& request) const;
  v1::Cache cache(const v1::GetCacheRequest& request) const;
  v1::ClearedCache clear_cache(const v1::ClearCacheRequest& request) const;
  v1::UploadedModel upload_model(const Source<v1::UploadModelRequest>& receive, const Caller& caller);
  v1::Upload upload_data(const Source<v1::UploadDataRequest>& receive, const Caller& caller);
  void create_upload(const v1::CreateUploadRequest& request, const Caller& caller,
                     const Sink<v1::CreateUploadResponse>& send);
  v1::UploadBlobsResponse upload_blobs(const Source<v1::UploadBlobsRequest>& receive, const Caller& caller);
  v1::ListUploadsResponse list_uploads(const v1::ListUploadsRequest& request) const;
  v1::DeleteUploadResponse delete_upload(const v1::DeleteUploadRequest& request, const Caller& caller);

  // Shuts down in stages: refuses new jobs, suspends the running ones while their watchers still see it, and then
  // ends the streams with kUnavailable.
  void stop();
  std::chrono::milliseconds keepalive() const { return keepalive_; }
  bool accepts_jobs() const { return stage_ == Stage::kServing; }

 private:
  enum class Stage { kServing, kDraining, kStopped };
  class LongCall;

  // Plans a job, whose `references` are pinned, and refuses one that cannot run here.
  Submission prepare(const v1::JobSpec& spec, const std::string& job_file, const References& references,
                     const Caller& caller, const LongCall& call);
  std::vector<std::string> enqueue(std::span<const Submission> submissions, const Caller& caller);

  const Components components_;
  const std::chrono::milliseconds keepalive_;
  Tokens tokens_;
  JobRights rights_;
  Scheduler& scheduler_;
  Planner& planner_;
  Queries queries_;
  UploadStore uploads_;
  std::atomic<Stage> stage_ = Stage::kServing;
  Quota streams_{kMaxLongCalls, "streams"};
  Quota worker_calls_{kMaxLongCalls, "calls that wait for a worker"};
};

}  // namespace traind
