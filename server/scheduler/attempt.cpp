#include "server/scheduler/attempt.h"

#include <fmt/format.h>

#include "base/error.h"
#include "base/text.h"
#include "proto/tensorboard.h"
#include "server/job_state.h"
#include "server/launcher/preempted.h"
#include "server/log.h"
#include "server/store/sources.h"

namespace traind {
namespace {

using namespace std::chrono_literals;
using internal::WorkerMessage;

constexpr auto kCommitInterval = 2s;

std::optional<EventFile> open_events(const StateFolder& folder, const v1::Job& job) {
  if (!job.spec().tensorboard()) return std::nullopt;
  return EventFile(folder.jobs() / job.id() / "tensorboard", job, job.step());
}

void add_events(EventFile& events, const WorkerMessage& message) {
  if (message.rank() != 0) return;
  for (const v1::StepRecord& step : message.progress().steps()) events.add(step);
  if (message.has_validation()) events.add(message.validation());
}

std::string places_of(const v1::Job& job) {
  std::vector<std::string> names(std::max(job.spec().devices(), 1));
  for (int rank = 0; rank < std::ssize(names); ++rank) names[rank] = job.ranks(rank).device();
  return fmt::format("{}{}", fmt::join(names, ", "),
                     job.spec().nodes() > 1 ? fmt::format(" of each of {} nodes", job.spec().nodes()) : "");
}

}  // namespace

Attempt::Attempt(const Components& components, v1::Job job, std::vector<v1::Device> devices,
                 std::vector<std::string> data_roots, std::chrono::milliseconds folder_timeout,
                 std::function<void()> on_change)
    : components_(components),
      id_(job.id()),
      devices_(std::move(devices)),
      data_roots_(std::move(data_roots)),
      folder_timeout_(folder_timeout),
      staging_(components.folder.staging(id_, job.attempt() + 1)),
      on_change_(std::move(on_change)),
      job_(std::move(job)),
      extras_{.saved_time = Metrics::Clock::now()} {
  job_.set_state(v1::JOB_STATE_RUNNING);
  job_.set_device(devices_[0].name());
  job_.clear_ranks();
  for (const v1::Device& device : devices_) job_.add_ranks()->set_device(device.name());
  job_.set_attempt(job_.attempt() + 1);
  job_.clear_reason();
  job_.clear_memory();
  if (!job_.has_start_time()) *job_.mutable_start_time() = timestamp_now();
}

Ending Attempt::run() {
  Ending ending{Ending::kInterrupted};
  try {
    if (start_worker()) ending = supervise();
  } catch (const OutOfReach& error) {
    ending = {Ending::kOutOfReach, error.what()};
  } catch (const PreemptedByCluster& error) {
    ending = {Ending::kInterrupted, error.what()};
  } catch (const std::exception& error) {
    ending = {is_disk_full(error) ? Ending::kDiskFull : Ending::kFailed, error.what()};
  }
  std::unique_ptr<Worker> leaving;
  {
    const std::lock_guard lock(mutex_);
    leaving.swap(worker_);
  }
  leaving.reset();
  discard_folder(staging_);
  components_.folder.trim_cache();
  return ending;
}

bool Attempt::start_worker() {
  // A folder that was only moved or unmounted must not be created again, or it could not be moved back.
  if (const auto missing = find_missing_folder(components_, job())) throw OutOfReach(*missing);
  components_.folder.create_job(id_);
  std::filesystem::create_directories(staging_);
  {
    const std::lock_guard lock(mutex_);
    log_ = std::make_unique<JobLog>(components_.folder.job_log(id_));
  }
  components_.checkpoints.adopt(job());
  start_ = components_.checkpoints.latest(job(), [this](const std::string& warning) { warn(warning); });

  const std::lock_guard lock(mutex_);
  if (has_ended(job_) || suspending_) return false;
  components_.store.begin_attempt(job_);
  read_best_validation();
  commit_time_ = Clock::now();
  if (start_) extras_.saved_time = Metrics::Clock::from_time_t(start_->create_time().seconds());
  components_.metrics.observe_job(job_, extras_);
  note(fmt::format("attempt {} starts on {}{}", job_.attempt(), places_of(job_),
                   start_ ? fmt::format(" from the checkpoint of step {}", start_->step()) : ""));
  // The device's warnings may differ from those of the daemon that planned the job.
  for (const std::string& warning : devices_[0].warnings()) {
    add_warning(job_, warning);
    note(warning);
  }

  worker_ = components_.launcher.launch_ranks(tasks(), [this](std::string_view text) { log_->append(text); });
  return true;
}

std::vector<internal::DaemonMessage> Attempt::tasks() const {
  internal::DaemonMessage message;
  internal::TrainTask& task = *message.mutable_train();
  task.set_job_id(id_);
  task.set_owner(job_.owner());
  *task.mutable_spec() = job_.spec();
  task.mutable_data_roots()->Assign(data_roots_.begin(), data_roots_.end());
  task.set_staging_folder(staging_);
  if (start_) task.set_resume_folder(start_->path());
  *task.mutable_folders() = worker_folders(components_.folder, job_.owner(), components_.folder.sources() / id_);
  task.mutable_folders()->set_model(components_.folder.model(id_));
  task.set_planned_bytes(job_.planned_bytes());
  task.set_planned_host_bytes(job_.planned_host_bytes());
  task.set_total_steps(job_.total_steps());

  // A CPU's sums depend on its number of threads, and all ranks must make the same update.
  const int cores = std::ranges::min(devices_, {}, &v1::Device::cores_size).cores_size();
  std::vector<internal::DaemonMessage> by_rank;
  for (const v1::Device& device : devices_) {
    *task.mutable_device() = device;
    task.mutable_device()->mutable_cores()->Truncate(cores);
    task.set_device_lock_file(components_.folder.device_lock(device.name()));
    if (devices_.size() > 1) {
      task.mutable_membership()->set_rank(static_cast<int32_t>(by_rank.size()));
      task.mutable_membership()->set_ranks(static_cast<int32_t>(devices_.size()));
    }
    by_rank.push_back(message);
  }
  return by_rank;
}

Ending Attempt::supervise() {
  std::optional<Ending> outcome;
  std::optional<EventFile> events = open_events(components_.folder, job());
  while (!worker_->hung_up()) {
    const std::optional<WorkerMessage> message = worker_->receive(1h);
    if (!message) continue;
    if (events) add_events(*events, *message);
    switch (message->kind_case()) {
      case WorkerMessage::kHello: note_rank(*message); break;
      case WorkerMessage::kDelay:
        note_rank(*message);
        update(/*commit=*/false, [] {});
        break;
      case WorkerMessage::kProgress:
        note_rank(*message);
        if (message->rank() == 0) apply(message->progress());
        break;
      case WorkerMessage::kWarning:
        warn(message->warning());
        update(/*commit=*/false, [] {});
        break;
      case WorkerMessage::kValidation: apply(message->validation()); break;
      case WorkerMessage::kCheckpoint: publish(message->checkpoint()); break;
      case WorkerMessage::kPlan:
        apply(message->plan());
        outcome = Ending{Ending::kInterrupted,
                         message->plan().has_spec() ? "it has timed its steps" : "it was planned again"};
        break;
      case WorkerMessage::kFailure: outcome = ending_of(message->failure()); break;
      case WorkerMessage::kFinished:
        outcome = {message->finished().suspended() ? Ending::kSuspended : Ending::kFinished,
                   message->finished().reason()};
        break;
      default: fail(ErrorCode::kInternal, "the worker broke the protocol; is it from the same build as the daemon?");
    }
  }
  const std::string how_it_ended = worker_->wait();
  return outcome.value_or(Ending{Ending::kCrashed, "the worker " + how_it_ended});
}

void Attempt::update(bool commit, const std::function<void()>& change) {
  {
    const std::lock_guard lock(mutex_);
    if (has_ended(job_)) return;
    change();
    components_.metrics.observe_job(job_, extras_);
    if (commit || Clock::now() - commit_time_ >= kCommitInterval) {
      components_.store.save(job_);
      commit_time_ = Clock::now();
    }
  }
  on_change_();
}

void Attempt::apply(const internal::Progress& progress) {
  update(/*commit=*/false, [&] {
    if (!progress.steps().empty()) {
      components_.store.buffer_steps(id_, progress.steps());
      const v1::StepRecord& last = *progress.steps().rbegin();
      job_.set_step(last.step());
      job_.set_loss(last.loss());
      job_.set_lr(last.lr());
    }
    job_.set_epoch(progress.epoch());
    job_.set_phase(progress.phase());
    job_.set_samples_per_second(progress.samples_per_second());
    job_.set_eta_seconds(progress.eta_seconds());
    job_.set_skipped_samples(progress.skipped_samples());
    *job_.mutable_memory() = progress.memory();
    extras_.data_wait_seconds = progress.data_wait_seconds();
    extras_.wrong_kernels = progress.wrong_kernels();
  });
}

void Attempt::note_rank(const WorkerMessage& message) {
  const std::lock_guard lock(mutex_);
  if (has_ended(job_)) return;
  v1::Rank& rank = *job_.mutable_ranks(message.rank());
  if (message.has_hello()) return rank.set_node(as_message(message.hello().node()));
  if (message.has_progress()) {
    *rank.mutable_memory() = message.progress().memory();
    data_waits_.erase(message.rank());
    if (message.progress().has_data_wait()) data_waits_[message.rank()] = message.progress().data_wait();
    // The rank that waits most holds up the others.
    const auto worst = std::ranges::max_element(data_waits_, {}, [](const auto& wait) { return wait.second.share(); });
    job_.clear_data_wait();
    if (worst != data_waits_.end()) *job_.mutable_data_wait() = worst->second;
  }
  const std::string& reason = message.has_delay() ? message.delay().reason() : message.progress().waiting_reason();
  waiting_reasons_.erase(message.rank());
  if (!reason.empty()) waiting_reasons_[message.rank()] = as_message(reason);
  if (!pausing_) show_reason();
}

void Attempt::show_reason() {
  if (pausing_) return job_.set_reason("pausing after this step");
  if (!preemption_.empty()) return job_.set_reason(preemption_ + "; stopping after this step");
  job_.set_reason(waiting_reasons_.empty() ? "" : waiting_reasons_.begin()->second);
}

void Attempt::apply(const v1::Validation& validation) {
  update(/*commit=*/false, [&] {
    components_.store.save_validation(job_, validation);
    commit_time_ = Clock::now();
  });
}

void Attempt::apply(const v1::Plan& plan) {
  update(/*commit=*/plan.has_spec(), [&] {
    if (plan.has_spec()) {  // The job has timed itself, and knows its steps.
      *job_.mutable_spec() = plan.spec();
      for (const std::string& warning : plan.warnings()) add_warning(job_, warning);
    } else if (job_.planned_bytes() > 0) {  // A job from a rebuilt index had no plan.
      add_warning(job_,
                  fmt::format("its data or its device changed, so it was planned again: {} steps in {}, from {} in {}",
                              plan.total_steps(), format_bytes(plan.peak_bytes()), job_.total_steps(),
                              format_bytes(job_.planned_bytes())));
    }
    const int64_t min_bytes = job_.min_bytes();
    set_planned_amounts(job_, plan);
    if (plan.has_spec()) job_.set_min_bytes(min_bytes);  // Such a plan has not searched for the minimum.
    // Offering it this device again would only bring the same answer.
    if (plan.peak_bytes() > devices_[0].capacity_bytes()) job_.set_min_bytes(plan.peak_bytes());
  });
}

v1::Job Attempt::job() const {
  const std::lock_guard lock(mutex_);
  return job_;
}

void Attempt::set_pausing(bool pausing) {
  const std::lock_guard lock(mutex_);
  if (has_ended(job_)) refuse_ended(job_);
  if (pausing == pausing_) return;
  components_.store.set_pausing(id_, pausing);
  pausing_ = pausing;
  show_reason();
  if (!std::exchange(suspending_, true) && worker_) worker_->suspend();
}

void Attempt::warn(const std::string& warning) {
  const std::lock_guard lock(mutex_);
  read_best_validation();  // The warning may mean that the best checkpoint was set aside.
  if (add_warning(job_, warning)) note(warning);
}

void Attempt::cancel() {
  const std::lock_guard lock(mutex_);
  if (has_ended(job_)) return;  // Only an earlier cancellation can have ended it.
  v1::Job cancelled = job_;
  set_cancelled(cancelled);
  components_.store.change_state(cancelled);
  job_ = std::move(cancelled);
  if (worker_) worker_->kill();
}

void Attempt::suspend() {
  const std::lock_guard lock(mutex_);
  suspending_ = true;
  if (worker_) worker_->suspend();
}

void Attempt::preempt(const std::string& id, int32_t priority) {
  const std::lock_guard lock(mutex_);
  if (has_ended(job_)) return;
  suspending_ = true;
  preemption_ = fmt::format("preempted by job {}, of priority {}", id, priority);
  show_reason();
  if (worker_) worker_->suspend_urgently();
}

void Attempt::kill() {
  const std::lock_guard lock(mutex_);
  is_killed_ = true;
  if (worker_) worker_->kill();
}

void Attempt::note(const std::string& line) {
  log_info("job {}: {}", id_, line);
  if (log_) log_->append(fmt::format("traind: {}\n", line));
}

void refuse_ended(const v1::Job& job) {
  fail(ErrorCode::kFailedPrecondition, "job {} has already {}{}", job.id(),
       job.state() == v1::JOB_STATE_CANCELLED ? "been " : "", state_name(job.state()));
}

}  // namespace traind
