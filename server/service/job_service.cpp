#include "server/service/job_service.h"

#include <google/protobuf/util/message_differencer.h>

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "base/text.h"
#include "proto/warnings.h"
#include "server/job_state.h"
#include "server/service/grids.h"
#include "server/service/job_search.h"
#include "server/service/references.h"
#include "server/store/events.h"
#include "server/strings.h"

namespace traind {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// How soon a waiting stream notices new log lines, a caller that has left, or the shutdown.
constexpr auto kPollInterval = 200ms;
constexpr auto kCancelTimeout = 5s;
constexpr auto kPauseTimeout = 45s;
constexpr size_t kSweepNameLength = 6;
constexpr int64_t kChunkBytes = 1 << 20;
// Replies stay under the 4 MiB that gRPC clients accept by default.
constexpr size_t kMaxPageBytes = 2 << 20;

struct PageLimits {
  int usual;
  int most;
};
constexpr PageLimits kJobPages{.usual = 100, .most = 1000};
constexpr PageLimits kEventPages{.usual = 100, .most = 1000};
constexpr PageLimits kHistoryPages{.usual = 10'000, .most = 20'000};

int page_size(int asked, PageLimits limits) {
  if (asked < 0) refuse("page_size is {}, and cannot be negative", asked);
  return asked == 0 ? limits.usual : std::min(asked, limits.most);
}

template <typename Position>
Position page_position(const std::string& token, Position first_page) {
  if (token.empty()) return first_page;
  const std::optional<int64_t> position = parse_count(token);
  if (!position || !std::in_range<Position>(*position)) refuse("page_token {:?} is not from an earlier reply", token);
  return static_cast<Position>(*position);
}

v1::Plan make_plan(Planner& planner, const v1::PlanJobRequest& request, const References& references, bool submits,
                   const StateFolder& folder, const std::string& owner, const std::vector<v1::Device>& devices,
                   const std::function<void()>& check_wanted) {
  internal::PlanTask task;
  *task.mutable_folders() = worker_folders(folder, owner, references.sources().folder);
  if (submits && request.spec().model().has_onnx())
    task.mutable_folders()->set_model(references.sources().folder / Sources::kModel);
  task.set_details(!submits);
  v1::Plan plan = planner.plan(request, std::move(task), devices, check_wanted);
  for (const std::string& warning : references.warnings()) plan.add_warnings(warning);
  return plan;
}

void check_present(const Caller& caller) {
  if (caller.has_left()) fail(ErrorCode::kUnavailable, "the caller has left");
}

v1::Job with_class_scores(const Store& store, v1::Job job) {
  store.add_class_scores(job);
  return job;
}

}  // namespace

// Counts a call against kMaxLongCalls, and knows when it must end.
class JobService::LongCall {
 public:
  LongCall(JobService& service, const Caller& caller, Stage ends_at)
      : service_(service),
        caller_(caller),
        ends_at_(ends_at),
        slot_(ends_at == Stage::kStopped ? service.streams_.take() : service.worker_calls_.take()) {}

  void check_wanted() const {
    if (service_.stage_ >= ends_at_) fail(ErrorCode::kUnavailable, "the daemon is shutting down");
    check_present(caller_);
  }

  std::function<void()> checker() const {
    return [this] { check_wanted(); };
  }

  // For a call that starts workers. The turn lasts as long as the call.
  void take_turn() { turn_ = service_.rights_.take_turn(caller_, checker()); }

  void send_file(const File& file, const Sink<v1::Chunk>& send) const {
    v1::Chunk chunk;
    for (const int64_t end = file.size(); chunk.next_offset() < end;) {
      check_wanted();
      chunk.mutable_data()->resize(std::min(kChunkBytes, end - chunk.next_offset()));
      file.read_at(chunk.next_offset(), std::as_writable_bytes(std::span(*chunk.mutable_data())));
      chunk.set_next_offset(chunk.next_offset() + std::ssize(chunk.data()));
      send(chunk);
    }
  }

 private:
  JobService& service_;
  const Caller& caller_;
  Stage ends_at_;
  Quota::Slot slot_;
  Turns::Turn turn_;
};

v1::Job JobService::submit(const v1::SubmitJobRequest& request, const Caller& caller) {
  check_name("request_id", request.request_id());
  if (const auto earlier = components_.store.find_request(caller.name, request.request_id())) {
    return with_class_scores(components_.store, scheduler_.snapshot(*earlier).job);
  }
  rights_.check_spec(caller, request.spec());
  rights_.check_room(caller);
  scheduler_.check_room();
  LongCall call(*this, caller, Stage::kDraining);
  call.take_turn();
  v1::JobSpec spec = request.spec();
  const UploadStore::Hold uploads = uploads_.claim(spec, caller);
  const References references(spec, components_, scheduler_);
  Submission submission = prepare(spec, request.job_file(), references, caller, call);
  submission.request_id = request.request_id();
  return scheduler_.snapshot(enqueue({&submission, 1}, caller).front()).job;
}

v1::Grid JobService::submit_grid(const v1::SubmitGridRequest& request, const Caller& caller) {
  check_name("request_id", request.request_id());
  if (const auto earlier = find_grid(components_.store, caller.name, request.request_id()); !earlier.empty()) {
    return describe_grid(scheduler_, earlier);
  }
  LongCall call(*this, caller, Stage::kDraining);
  call.take_turn();
  std::vector<GridPoint> points = expand_grid(request, random_name(kSweepNameLength));
  for_each_point(points, [&](size_t index) { rights_.check_spec(caller, points[index].spec); });
  rights_.check_room(caller, points.size());
  scheduler_.check_room(points.size());
  std::vector<UploadStore::Hold> uploads;
  for_each_point(points, [&](size_t index) { uploads.push_back(uploads_.claim(points[index].spec, caller)); });
  const GridReferences references(points, components_, scheduler_);
  std::vector<Submission> submissions;
  for_each_point(points, [&](size_t index) {
    submissions.push_back(prepare(points[index].spec, request.job_file(), references[index], caller, call));
    submissions.back().request_id = grid_request_id(request.request_id(), index);
  });
  return describe_grid(scheduler_, enqueue(submissions, caller));
}

std::vector<std::string> JobService::enqueue(std::span<const Submission> submissions, const Caller& caller) {
  rights_.check_room(caller, submissions.size());
  std::vector<std::string> ids = scheduler_.submit(submissions);
  for (size_t i = 0; i < ids.size(); ++i) caller.record(ids[i], submissions[i].plan.spec().name());
  return ids;
}

Submission JobService::prepare(const v1::JobSpec& spec, const std::string& job_file, const References& references,
                               const Caller& caller, const LongCall& call) {
  v1::PlanJobRequest planning;
  *planning.mutable_spec() = spec;
  planning.set_job_file(job_file);
  v1::Plan plan = make_plan(planner_, planning, references, /*submits=*/true, components_.folder, caller.name,
                            scheduler_.devices(), call.checker());
  if (const auto misfit = planner_.misfit(plan)) throw Error(ErrorCode::kFailedPrecondition, *misfit);
  rights_.check_spec(caller, plan.spec());
  call.check_wanted();
  return {.plan = std::move(plan), .submitted = spec, .owner = caller.name, .sources = references.sources()};
}

v1::Plan JobService::plan(const v1::PlanJobRequest& request, const Caller& caller) {
  rights_.check_spec(caller, request.spec());
  LongCall call(*this, caller, Stage::kDraining);
  call.take_turn();
  v1::PlanJobRequest planning = request;
  const UploadStore::Hold uploads = uploads_.claim(request.spec(), caller);
  const References references(*planning.mutable_spec(), components_, scheduler_);
  v1::Plan plan = make_plan(planner_, planning, references, /*submits=*/false, components_.folder, caller.name,
                            scheduler_.devices(), call.checker());
  const bool is_refused =
      std::ranges::any_of(plan.warnings(), [](const std::string& text) { return text.starts_with(kRefusalWarning); });
  if (const auto misfit = planner_.misfit(plan); misfit && !is_refused)
    plan.add_warnings(std::string(kRefusalWarning) + *misfit);
  return plan;
}

v1::Job JobService::get(const v1::GetJobRequest& request) const {
  return with_class_scores(components_.store, scheduler_.snapshot(request.id()).job);
}

v1::ListJobsResponse JobService::list(const v1::ListJobsRequest& request) const {
  check_labels(request.labels());
  const int limit = page_size(request.page_size(), kJobPages);
  const int64_t before = page_position(request.page_token(), std::numeric_limits<int64_t>::max());
  v1::ListJobsResponse page = search_jobs(components_.store, request, before, limit, kMaxPageBytes);
  scheduler_.refresh(*page.mutable_jobs());
  return page;
}

v1::Comparison JobService::compare(const v1::CompareJobsRequest& request) const {
  return compare_found_jobs(components_.store, scheduler_, request);
}

void JobService::watch(const v1::WatchJobRequest& request, const Caller& caller, const Sink<v1::Job>& send) {
  const LongCall call(*this, caller, Stage::kStopped);
  v1::Job sent;
  auto keepalive_time = Clock::time_point::max();
  const auto send_latest = [&] {
    send(sent);
    keepalive_time = Clock::now() + keepalive_;
  };
  while (true) {
    const Scheduler::Snapshot seen = scheduler_.snapshot(request.id());
    // Only the last message has the classes, as the others come several times a second.
    if (seen.settled) return send(with_class_scores(components_.store, seen.job));
    if (!has_ended(seen.job) && !google::protobuf::util::MessageDifferencer::Equals(seen.job, sent)) {
      sent = seen.job;
      send_latest();
    }
    do {
      call.check_wanted();
      if (Clock::now() >= keepalive_time) send_latest();
    } while (!scheduler_.wait_for_change(seen, kPollInterval));
    check_present(caller);
  }
}

v1::Job JobService::pause(const v1::PauseJobRequest& request, const Caller& caller) {
  scheduler_.pause(request.id());
  // The reply waits for the checkpoint, so that the caller finds the device free.
  const auto deadline = Clock::now() + kPauseTimeout;
  Scheduler::Snapshot seen = scheduler_.snapshot(request.id());
  const int32_t attempt = seen.job.attempt();
  while (seen.job.state() == v1::JOB_STATE_RUNNING && seen.job.attempt() == attempt && Clock::now() < deadline) {
    check_present(caller);
    scheduler_.wait_for_change(seen, kPollInterval);
    seen = scheduler_.snapshot(request.id());
  }
  return with_class_scores(components_.store, std::move(seen.job));
}

v1::Job JobService::resume(const v1::ResumeJobRequest& request, const Caller& caller) {
  const v1::JobState state = scheduler_.snapshot(request.id()).job.state();
  if (state == v1::JOB_STATE_PAUSED || state == v1::JOB_STATE_FAILED) rights_.check_room(caller);
  scheduler_.resume(request.id());
  return with_class_scores(components_.store, scheduler_.snapshot(request.id()).job);
}

v1::DeleteJobResponse JobService::remove(const v1::DeleteJobRequest& request) {
  const v1::Job job = scheduler_.snapshot(request.id()).job;
  uploads_.renew(job.spec(), job.owner());
  scheduler_.remove(request.id());
  return {};
}

v1::Job JobService::cancel(const v1::CancelJobRequest& request, const Caller& caller) {
  scheduler_.cancel(request.id());
  // The reply waits for the worker to go, so that the caller finds the device free.
  Scheduler::Snapshot seen = scheduler_.snapshot(request.id());
  for (auto deadline = Clock::now() + kCancelTimeout; !seen.settled && Clock::now() < deadline;) {
    check_present(caller);
    if (!scheduler_.wait_for_change(seen, kPollInterval)) continue;
    deadline = Clock::now() + kCancelTimeout;
    seen = scheduler_.snapshot(request.id());
  }
  return with_class_scores(components_.store, std::move(seen.job));
}

v1::History JobService::history(const v1::GetHistoryRequest& request) const {
  const std::string id = scheduler_.snapshot(request.id()).job.id();
  if (request.max_points() < 0) refuse("max_points is {}, and cannot be negative", request.max_points());
  if (request.max_points() > 0) {
    if (request.page_size() != 0 || !request.page_token().empty()) refuse("give max_points or pages, not both");
    return components_.store.sampled_history(id, std::min(request.max_points(), kHistoryPages.most));
  }
  return components_.store.history(id, page_position(request.page_token(), int32_t{0}),
                                   page_size(request.page_size(), kHistoryPages));
}

void JobService::stream_logs(const v1::StreamLogsRequest& request, const Caller& caller, const Sink<v1::Chunk>& send) {
  const LongCall call(*this, caller, Stage::kStopped);
  Scheduler::Snapshot seen = scheduler_.snapshot(request.id());
  LogReader log(components_.folder.job_log(seen.job.id()), request.offset());
  v1::Chunk chunk;
  // An empty chunk tells a follower that the stream has begun, and then that it is alive.
  auto keepalive_time = request.follow() ? Clock::time_point::min() : Clock::time_point::max();
  while (true) {
    call.check_wanted();
    chunk.set_data(log.read());
    chunk.set_next_offset(log.offset());
    if (!chunk.data().empty() || Clock::now() >= keepalive_time) {
      send(chunk);
      if (request.follow()) keepalive_time = Clock::now() + keepalive_;
    }
    if (!chunk.data().empty()) continue;
    if (seen.settled || !request.follow()) return;
    scheduler_.wait_for_change(seen, kPollInterval);
    seen = scheduler_.snapshot(request.id());
  }
}

v1::ListCheckpointsResponse JobService::list_checkpoints(const v1::ListCheckpointsRequest& request) const {
  const std::vector<v1::Checkpoint> found = components_.checkpoints.list(scheduler_.snapshot(request.id()).job.id());
  v1::ListCheckpointsResponse response;
  response.mutable_checkpoints()->Assign(found.begin(), found.end());
  return response;
}

void JobService::export_weights(const v1::ExportWeightsRequest& request, const Caller& caller,
                                const Sink<v1::Chunk>& send) {
  LongCall call(*this, caller, Stage::kStopped);
  const v1::Job job = scheduler_.snapshot(request.id()).job;
  if (request.format() == "onnx") {
    check_role(caller, Role::kMember, "an ONNX export, which starts a worker,");
    // The graph is one of the owner's files.
    if (job.spec().model().has_onnx()) check_owner(caller, job.id(), job.owner(), "exporting an imported graph");
    call.take_turn();
    call.send_file(queries_.export_graph(job, request.checkpoint(), call.checker()), send);
    return caller.record(job.id(), "onnx");
  }
  if (!request.format().empty() && request.format() != "safetensors") {
    refuse(R"(format is {:?}; it is "safetensors" or "onnx")", request.format());
  }
  const auto warn = [&](const std::string& warning) { scheduler_.warn(job.id(), warning); };
  call.send_file(components_.checkpoints.open_weights(job, request.checkpoint(), warn), send);
  caller.record(job.id(), "safetensors");
}

v1::Validation JobService::evaluate(const v1::EvaluateJobRequest& request, const Caller& caller) {
  LongCall call(*this, caller, Stage::kDraining);
  call.take_turn();
  return queries_.evaluate(request, caller, call.checker());
}

void JobService::predict(const Source<v1::PredictRequest>& receive, const Caller& caller,
                         const Sink<v1::PredictResponse>& send) {
  LongCall call(*this, caller, Stage::kDraining);
  call.take_turn();
  queries_.predict(receive, caller, call.checker(), [&](const v1::PredictResponse& answer) {
    check_present(caller);
    send(answer);
  });
}

v1::Profile JobService::profile(const v1::ProfileJobRequest& request, const Caller& caller) {
  LongCall call(*this, caller, Stage::kDraining);
  call.take_turn();
  return queries_.profile(request, call.checker());
}

v1::Identity JobService::who_am_i(const v1::WhoAmIRequest& /*request*/, const Caller& caller) const {
  return rights_.identity_of(caller);
}

v1::ListEventsResponse JobService::list_events(const v1::ListEventsRequest& request, const Caller& caller) const {
  return stored_events(components_.store, request, caller.is_admin() ? "" : caller.name,
                       page_position(request.page_token(), std::numeric_limits<int64_t>::max()),
                       page_size(request.page_size(), kEventPages));
}

v1::ListDevicesResponse JobService::list_devices(const v1::ListDevicesRequest& /*request*/) const {
  const std::vector<v1::Device> devices = scheduler_.devices();
  v1::ListDevicesResponse response;
  response.mutable_devices()->Assign(devices.begin(), devices.end());
  return response;
}

v1::UploadedModel JobService::upload_model(const Source<v1::UploadModelRequest>& receive, const Caller& caller) {
  const LongCall call(*this, caller, Stage::kDraining);
  return uploads_.add_model(receive, caller, call.checker());
}

v1::Upload JobService::upload_data(const Source<v1::UploadDataRequest>& receive, const Caller& caller) {
  const LongCall call(*this, caller, Stage::kDraining);
  return uploads_.add_files(receive, caller, call.checker());
}

void JobService::create_upload(const v1::CreateUploadRequest& request, const Caller& caller,
                               const Sink<v1::CreateUploadResponse>& send) {
  const LongCall call(*this, caller, Stage::kDraining);
  uploads_.create(request, caller, call.checker(), send);
}

v1::UploadBlobsResponse JobService::upload_blobs(const Source<v1::UploadBlobsRequest>& receive, const Caller& caller) {
  const LongCall call(*this, caller, Stage::kDraining);
  return uploads_.add_blobs(receive, caller, call.checker());
}

v1::ListUploadsResponse JobService::list_uploads(const v1::ListUploadsRequest& request) const {
  return uploads_.list(request, page_size(request.page_size(), kJobPages));
}

v1::DeleteUploadResponse JobService::delete_upload(const v1::DeleteUploadRequest& request, const Caller& caller) {
  uploads_.remove(request, caller);
  return {};
}

void JobService::stop() {
  stage_ = Stage::kDraining;
  scheduler_.stop();
  stage_ = Stage::kStopped;
}

}  // namespace traind
