#include "server/scheduler/scheduler.h"

#include "base/error.h"
#include "base/text.h"
#include "server/job_state.h"
#include "server/log.h"
#include "server/strings.h"

namespace traind {
namespace {

using namespace std::chrono_literals;

constexpr size_t kIdLength = 8;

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

void check_room_in(const Queue& queue, size_t limit) {
  if (queue.waiting() >= limit) {
    fail(ErrorCode::kResourceExhausted, "{} jobs are queued, which is the limit; wait, or cancel some", limit);
  }
}

}  // namespace

Scheduler::Scheduler(const Facilities& facilities, Options options)
    : facilities_(facilities),
      options_(std::move(options)),
      queue_(options_.devices, options_.jobs_per_device, options_.host_bytes) {
  recover();
}

void Scheduler::recover() {
  discard_folder(facilities_.folder.staging());
  for (const std::string& id : facilities_.store.ids_in_state(v1::JOB_STATE_RUNNING)) {
    v1::Job job = load(id).job;
    set_stopped(job, v1::JOB_STATE_QUEUED, "");
    facilities_.checkpoints.prune(id, job.spec());
    facilities_.store.end_attempt(job, {Ending::kInterrupted, "the daemon died"});
    log_info("job {}: left running by the last daemon, and queued again at step {}", id, job.step());
  }
  for (const std::string& id : facilities_.store.ids_in_state(v1::JOB_STATE_QUEUED)) {
    const JobRecord record = load(id);
    enqueue(record.job, record.sequence);
  }
}

void Scheduler::start() {
  const std::lock_guard lock(mutex_);
  dispatching_ = true;
  dispatch();
}

void Scheduler::stop() {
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

void Scheduler::check_room() const {
  const std::lock_guard lock(mutex_);
  check_room_in(queue_, options_.max_queued_jobs);
}

std::string Scheduler::submit(const v1::Plan& plan, const std::string& request_id) {
  const std::lock_guard lock(mutex_);
  if (const std::optional<std::string> earlier = facilities_.store.find_request(request_id)) return *earlier;
  check_room_in(queue_, options_.max_queued_jobs);
  v1::Job job = job_from(plan);
  do {
    job.set_id(random_name(kIdLength));
  } while (facilities_.store.find(job.id()));
  const std::vector<std::string> none;
  enqueue(job, facilities_.store.insert(job, request_id, options_.jobs_keep_data_roots ? options_.data_roots : none));
  log_info("job {}: accepted, with {} steps in {}", job.id(), job.total_steps(), format_bytes(job.planned_bytes()));
  dispatch();
  return job.id();
}

void Scheduler::cancel(const std::string& id) {
  const std::lock_guard lock(mutex_);
  if (const auto running = running_.find(id); running != running_.end()) return running->second.attempt->cancel();
  commit_cancellation(facilities_.store, load(id).job);
  log_info("job {}: cancelled", id);
  unrecorded_.erase(id);
  queue_.remove(id);
  dispatch();
}

Scheduler::Snapshot Scheduler::snapshot(const std::string& id) const {
  std::unique_lock lock(mutex_);
  const uint64_t revision = revision_of(id);
  if (const auto running = running_.find(id); running != running_.end()) {
    const std::shared_ptr<Attempt> attempt = running->second.attempt;
    lock.unlock();  // The attempt may be in a commit.
    return {.job = attempt->job(), .revision = revision};
  }
  v1::Job job = unrecorded_.contains(id) ? unrecorded_.at(id) : load(id).job;
  if (job.state() == v1::JOB_STATE_QUEUED) {
    job.set_reason(dispatching_ ? queue_.reason(id) : "waiting for a daemon; start traind on this state directory");
  }
  const bool settled = has_ended(job);
  return {std::move(job), settled, revision};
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
  std::optional<JobRecord> record = facilities_.store.find(id);
  if (!record) fail(ErrorCode::kNotFound, "there is no job {:?}; trainctl list shows the jobs", id.substr(0, 64));
  return std::move(*record);
}

void Scheduler::enqueue(const v1::Job& job, int64_t sequence) {
  queue_.push(
      {job.id(), job.spec().priority(), sequence, job.planned_bytes(), job.planned_host_bytes(), job.gpu_model()});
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
  queue_revision_ = ++last_revision_;
  changed_.notify_all();
}

void Scheduler::start_attempt(const Queue::Placement& placement) {
  const std::string& id = placement.id;
  JobRecord record = load(id);
  record.data_roots.insert(record.data_roots.begin(), options_.data_roots.begin(), options_.data_roots.end());
  const auto on_change = [this, id] {
    const std::lock_guard lock(mutex_);
    running_.at(id).revision = ++last_revision_;
    changed_.notify_all();
  };
  const auto attempt = std::make_shared<Attempt>(facilities_, std::move(record.job), placement.device,
                                                 std::move(record.data_roots), on_change);
  threads_.push_back(
      std::async(std::launch::async, [this, id, sequence = record.sequence, attempt] { run(id, sequence, *attempt); }));
  running_[id] = {attempt, ++last_revision_};
}

void Scheduler::run(const std::string& id, int64_t sequence, Attempt& attempt) {
  Ending ending = attempt.run();
  // Under the lock, so that whoever sees the job's end also sees its memory free.
  const std::lock_guard lock(mutex_);
  const bool recorded = attempt.conclude(std::move(ending));
  const v1::Job job = attempt.job();
  if (!recorded) unrecorded_[id] = job;
  running_.erase(id);
  queue_.remove(id);
  if (job.state() == v1::JOB_STATE_QUEUED) enqueue(job, sequence);
  dispatch();
}

}  // namespace traind
