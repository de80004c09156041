#include "server/scheduler/scheduler.h"

#include "base/error.h"
#include "base/text.h"
#include "server/job_state.h"
#include "server/log.h"
#include "server/store/recovery.h"
#include "server/store/turn.h"
#include "server/strings.h"

namespace traind {
namespace {

using namespace std::chrono_literals;

constexpr size_t kIdLength = 8;
constexpr auto kDiskInterval = 3s;

v1::Job job_from(const v1::Plan& plan) {
  v1::Job job;
  job.set_state(v1::JOB_STATE_QUEUED);
  *job.mutable_spec() = plan.spec();
  *job.mutable_warnings() = plan.warnings();
  set_planned_amounts(job, plan);
  job.set_gpu_model(plan.gpu_model());
  *job.mutable_create_time() = timestamp_now();
  return job;
}

void move_durably(const std::filesystem::path& from, const std::filesystem::path& to) {
  std::filesystem::create_directories(to.parent_path());
  std::filesystem::rename(from, to);
  for (const std::filesystem::path& inner : entries_of(to)) {
    if (std::filesystem::is_directory(inner)) sync_folder(inner);
  }
  for (const auto& folder : {to, to.parent_path(), to.parent_path().parent_path()}) sync_folder(folder);
}

void take_over(const Sources& sources, const std::string& id, const StateFolder& folder) {
  const std::filesystem::path own_sources = folder.sources() / id;
  if (!std::filesystem::is_empty(sources.folder)) move_durably(sources.folder, own_sources);
  if (std::filesystem::exists(own_sources / Sources::kModel))
    move_durably(own_sources / Sources::kModel, folder.model(id));
}

void check_room_in(const Queue& queue, size_t limit, size_t jobs = 1) {
  if (queue.waiting() >= limit) {
    fail(ErrorCode::kResourceExhausted, "{} jobs are queued, which is the limit; wait, or cancel some", limit);
  }
  if (queue.waiting() + jobs > limit) {
    fail(ErrorCode::kResourceExhausted, "the queue has room for {} more jobs, not for {}; wait, or cancel some",
         limit - queue.waiting(), jobs);
  }
}

}  // namespace

Scheduler::Scheduler(const Components& components, Options options)
    : components_(components),
      options_(std::move(options)),
      queue_(options_.devices, options_.jobs_per_device, options_.host_bytes, options_.uses_cluster) {
  recover(components_.folder, components_.store, components_.checkpoints);
  StoredTurns turns = load_turns(components_.store);
  queue_.restore(turns);
  for (const std::string& id : components_.store.ids_in_state(v1::JOB_STATE_QUEUED)) {
    const JobRecord record = load(id);
    enqueue(record.job, record.sequence, turns.by_job[id]);
  }
}

void Scheduler::start() {
  const std::lock_guard lock(mutex_);
  dispatching_ = true;
  disk_watcher_ = std::jthread([this](const std::stop_token& stop) { watch_disk(stop); });
  dispatch();
}

void Scheduler::stop() {
  disk_watcher_ = {};
  std::list<std::future<void>> threads;  // Joined after the lock is released.
  std::unique_lock lock(mutex_);
  dispatching_ = false;
  const auto idle = [&] { return running_.empty(); };
  for (const auto& [id, running] : running_) running.attempt->suspend();
  changed_.wait_for(lock, options_.suspend_timeout, idle);
  for (const auto& [id, running] : running_) {
    log_warning("job {}: its worker did not stop in time, and is killed", id);
    running.attempt->kill();
  }
  changed_.wait(lock, idle);
  threads.swap(threads_);
}

void Scheduler::check_room(size_t jobs) const {
  const std::lock_guard lock(mutex_);
  check_room_in(queue_, options_.max_queued_jobs, jobs);
}

std::vector<std::string> Scheduler::submit(std::span<const Submission> submissions) {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> ids;
  for (const Submission& submission : submissions) {
    if (const auto earlier = components_.store.find_request(submission.owner, submission.request_id)) {
      ids.push_back(*earlier);
    }
  }
  if (!ids.empty()) return ids;
  check_room_in(queue_, options_.max_queued_jobs, submissions.size());
  std::vector<NewJob> jobs;
  for (const Submission& submission : submissions) {
    v1::Job job = job_from(submission.plan);
    job.set_owner(submission.owner);
    if (const std::optional<std::string> missing = queue_.missing_for_ranks(queue_entry(job, 0, 0))) {
      fail(ErrorCode::kFailedPrecondition, "the job{} needs {}",
           submissions.size() > 1 ? fmt::format(" {:?}", job.spec().name()) : "", *missing);
    }
    do {
      job.set_id(random_name(kIdLength));
    } while (components_.store.find(job.id()) || std::ranges::count(ids, job.id()) > 0);
    ids.push_back(job.id());
    jobs.push_back({.record = {.job = std::move(job),
                               .data_roots = options_.data_roots,
                               .keeps_data_roots = options_.jobs_keep_data_roots && submission.owner == kAdminName},
                    .request_id = submission.request_id,
                    .sources = submission.sources.job_ids,
                    .submitted = submission.submitted});
  }
  for (size_t i = 0; i < jobs.size(); ++i) take_over(submissions[i].sources, ids[i], components_.folder);
  const std::vector<int64_t> sequences = components_.store.insert_all(jobs);
  for (size_t i = 0; i < jobs.size(); ++i) {
    const v1::Job& job = jobs[i].record.job;
    enqueue(job, sequences[i]);
    log_info("job {}: accepted, with {} steps in {}", job.id(), job.total_steps(), format_bytes(job.planned_bytes()));
  }
  dispatch();
  return ids;
}

void Scheduler::pause(const std::string& id) {
  const std::lock_guard lock(mutex_);
  if (const auto running = running_.find(id); running != running_.end()) {
    running->second.attempt->set_pausing(true);
    queue_.set_pausing(id, true);
    return dispatch();
  }
  JobRecord record = load(id);
  if (has_ended(record.job)) refuse_ended(record.job);
  set_paused(record.job);
  change_state(std::move(record));
}

void Scheduler::resume(const std::string& id) {
  const std::lock_guard lock(mutex_);
  if (const auto running = running_.find(id); running != running_.end()) {
    running->second.attempt->set_pausing(false);
    return queue_.set_pausing(id, false);
  }
  JobRecord record = load(id);
  if (record.job.state() == v1::JOB_STATE_QUEUED) return;
  if (is_final(record.job)) {
    fail(ErrorCode::kFailedPrecondition,
         "job {0} is {1}, and only a paused or failed job can be resumed; to train on from its "
         "checkpoint, submit a job with \"resume_from\": \"job://{0}\"",
         id, record.job.state() == v1::JOB_STATE_CANCELLED ? "cancelled" : "finished");
  }
  check_room_in(queue_, options_.max_queued_jobs);
  set_stopped(record.job, v1::JOB_STATE_QUEUED, "");
  change_state(std::move(record));
}

void Scheduler::cancel(const std::string& id) {
  const std::lock_guard lock(mutex_);
  if (const auto running = running_.find(id); running != running_.end()) {
    running->second.attempt->cancel();
    return queue_.set_cancelled(id);
  }
  JobRecord record = load(id);
  if (record.job.state() == v1::JOB_STATE_CANCELLED) return;
  if (has_ended(record.job) && !unrecorded_.contains(id)) refuse_ended(record.job);
  set_cancelled(record.job);
  change_state(std::move(record));
  discard_folder(components_.folder.sources() / id);
}

void Scheduler::remove(const std::string& id) {
  {
    const std::lock_guard lock(mutex_);
    load(id);
    if (running_.contains(id)) fail(ErrorCode::kFailedPrecondition, "job {} is running; cancel it first", id);
    if (const std::optional<std::string> dependent = components_.store.find_dependent(id)) {
      fail(ErrorCode::kFailedPrecondition, "job {} starts from job {}; let it finish, or cancel it first", *dependent,
           id);
    }
    try {
      components_.store.mark_deleted(id);
    } catch (const Error& error) {
      if (!is_disk_full(error)) throw;
      discard_folder(components_.folder.jobs() / id);  // The reserve is spent, and this is the only room to be had.
      components_.store.mark_deleted(id);
    }
    unrecorded_.erase(id);
    queue_.remove(id);
    dispatch();
  }
  finish_deletion(components_.folder, components_.store, id);
  log_info("job {}: deleted", id);
}

void Scheduler::warn(const std::string& id, const std::string& warning) {
  const std::lock_guard lock(mutex_);
  if (const auto running = running_.find(id); running != running_.end()) return running->second.attempt->warn(warning);
  log_warning("job {}: {}", id, warning);
  v1::Job job = load(id).job;
  if (add_warning(job, warning) && !unrecorded_.contains(id)) components_.store.save(job);
}

void Scheduler::watch_disk(const std::stop_token& stop) {
  std::condition_variable_any never;
  std::unique_lock lock(mutex_);
  while (!never.wait_for(lock, stop, kDiskInterval, [&] { return stop.stop_requested(); })) {
    try {
      components_.folder.keep_reserve();
      for (const std::string& id : components_.store.ids_with_room(components_.folder.available_bytes())) {
        if (stores_.is_waiting(id)) continue;
        JobRecord record = load(id);
        // A checkpoint that is still being copied back would be taken for a damaged one.
        if (find_missing_folder(components_, record.job) || !components_.checkpoints.has_latest_in_full(id)) continue;
        set_stopped(record.job, v1::JOB_STATE_QUEUED, "");
        change_state(std::move(record));
      }
    } catch (const std::exception& error) {
      log_warning("cannot see whether the disk has room again: {}", error.what());
    }
  }
}

std::vector<std::string> Scheduler::data_roots(const std::string& id) const {
  const std::lock_guard lock(mutex_);
  return roots_of(load(id));
}

Scheduler::Snapshot Scheduler::snapshot(const std::string& id) const {
  std::unique_lock lock(mutex_);
  const uint64_t revision = revision_of(id);
  if (const auto running = running_.find(id); running != running_.end()) {
    const std::shared_ptr<Attempt> attempt = running->second.attempt;
    lock.unlock();  // The attempt may be in a commit.
    return {.job = attempt->job(), .revision = revision};
  }
  v1::Job job = load(id).job;
  if (job.state() == v1::JOB_STATE_QUEUED) explain_wait(job);
  const bool settled = has_ended(job);
  return {std::move(job), settled, revision};
}

void Scheduler::refresh(google::protobuf::RepeatedPtrField<v1::Job>& stored) const {
  std::vector<v1::Job*> stale;
  {
    const std::lock_guard lock(mutex_);
    for (v1::Job& job : stored) {
      if (job.state() == v1::JOB_STATE_QUEUED && queue_.is_waiting(job.id())) {
        explain_wait(job);
      } else if (job.state() == v1::JOB_STATE_QUEUED || job.state() == v1::JOB_STATE_RUNNING) {
        stale.push_back(&job);
      }
    }
  }
  for (v1::Job* job : stale) {
    try {
      *job = snapshot(job->id()).job;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kNotFound) throw;  // Otherwise it has just been deleted.
    }
  }
}

void Scheduler::explain_wait(v1::Job& queued) const {
  const std::string wait =
      dispatching_ ? queue_.reason(queued.id()) : "waiting for a daemon; start traind on this state directory";
  queued.set_reason(queued.reason().empty() ? wait : fmt::format("{}; {}", queued.reason(), wait));
  queued.set_queue_position(queue_.position(queued.id()));
}

bool Scheduler::wait_for_change(const Snapshot& seen, std::chrono::milliseconds timeout) const {
  std::unique_lock lock(mutex_);
  return changed_.wait_for(lock, timeout, [&] { return revision_of(seen.job.id()) != seen.revision; });
}

std::vector<v1::Device> Scheduler::devices() const {
  const std::lock_guard lock(mutex_);
  return queue_.devices();
}

JobRecord Scheduler::load(const std::string& id) const {
  std::optional<JobRecord> record = components_.store.find(id);
  if (!record) fail(ErrorCode::kNotFound, "there is no job {:?}; trainctl list shows the jobs", id.substr(0, 64));
  if (unrecorded_.contains(id)) record->job = unrecorded_.at(id);
  return std::move(*record);
}

std::vector<std::string> Scheduler::roots_of(const JobRecord& record) const {
  std::vector<std::string> roots = options_.data_roots;
  if (!record.keeps_data_roots && !options_.jobs_keep_data_roots) return roots;
  for (const std::string& root : record.data_roots) {
    if (std::ranges::find(roots, root) == roots.end()) roots.push_back(root);
  }
  return roots;
}

void Scheduler::change_state(JobRecord record) {
  v1::Job& job = record.job;
  components_.store.change_state(job);
  log_info("job {}: {} at step {}", job.id(), state_name(job.state()), job.step());
  unrecorded_.erase(job.id());
  queue_.remove(job.id());
  if (job.state() == v1::JOB_STATE_QUEUED) enqueue(job, record.sequence);
  if (has_ended(job)) options_.on_end(job);
  dispatch();
}

void Scheduler::enqueue(const v1::Job& job, int64_t sequence, int64_t turn) {
  queue_.push(queue_entry(job, sequence, turn));
}

uint64_t Scheduler::revision_of(const std::string& id) const {
  const auto running = running_.find(id);
  return running == running_.end() ? queue_revision_ : running->second.revision;
}

void Scheduler::dispatch() {
  threads_.remove_if([](const std::future<void>& thread) { return thread.wait_for(0s) == std::future_status::ready; });
  while (dispatching_) {
    const std::optional<Queue::Placement> placement = queue_.place_next();
    if (!placement) break;
    try {
      start_attempt(*placement);
    } catch (const std::exception& error) {
      log_warning("job {}: cannot start, and is left for the next daemon: {}", placement->id, error.what());
      queue_.remove(placement->id);
    }
  }
  preempt_victims();
  save_given_turns();
  queue_revision_ = ++last_revision_;
  changed_.notify_all();
}

void Scheduler::preempt_victims() {
  for (const auto& [victim, id, priority] : queue_.take_preemptions()) {
    Running& running = running_.at(victim);
    running.attempt->preempt(id, priority);
    running.revision = ++last_revision_;
  }
}

void Scheduler::save_given_turns() {
  try {
    if (const std::vector<GivenTurn> turns = queue_.take_turns(); !turns.empty()) save_turns(components_.store, turns);
  } catch (const Error& error) {
    log_warning("the next daemon may start the waiting jobs in another order: {}", error.what());
  }
}

void Scheduler::start_attempt(const Queue::Placement& placement) {
  const std::string& id = placement.id;
  JobRecord record = load(id);
  std::vector<std::string> roots = roots_of(record);
  record.job.set_planned_bytes(placement.bytes);
  const auto on_change = [this, id] {
    const std::lock_guard lock(mutex_);
    running_.at(id).revision = ++last_revision_;
    changed_.notify_all();
  };
  const auto attempt = std::make_shared<Attempt>(components_, std::move(record.job), placement.devices,
                                                 std::move(roots), options_.folder_timeout, on_change);
  threads_.push_back(std::async(std::launch::async, [this, id, sequence = record.sequence, turn = placement.turn,
                                                     attempt] { run(id, sequence, turn, *attempt); }));
  running_[id] = {attempt, ++last_revision_};
}

void Scheduler::run(const std::string& id, int64_t sequence, int64_t turn, Attempt& attempt) {
  Ending ending = attempt.run();
  // Under the lock, so that whoever sees the job's end also sees its memory free.
  const std::lock_guard lock(mutex_);
  const bool recorded = attempt.conclude(std::move(ending));
  const v1::Job job = attempt.job();
  stores_.note(id, attempt.unreached_path());
  if (!recorded) unrecorded_[id] = job;
  if (recorded && is_final(job)) discard_folder(components_.folder.sources() / id);
  running_.erase(id);
  queue_.remove(id);
  if (job.state() == v1::JOB_STATE_QUEUED) enqueue(job, sequence, turn);
  if (recorded && has_ended(job)) options_.on_end(job);
  dispatch();
}

}  // namespace traind
