// What the end of an attempt means for its job.

#include <fmt/format.h>

#include "base/error.h"
#include "base/text.h"
#include "proto/status.h"
#include "server/job_state.h"
#include "server/launcher/restarts.h"
#include "server/scheduler/attempt.h"

namespace traind {
namespace {

constexpr int kMaxCrashes = 3;
// What a disk must have beside a checkpoint, and must have gained since it was full.
constexpr int64_t kSpareBytes = 16 << 20;

}  // namespace

Ending Attempt::ending_of(const internal::Failure& failure) {
  if (failure.cause() == internal::Failure::CAUSE_DISK_FULL) {
    components_.metrics.count_checkpoint_failure();
    return {Ending::kDiskFull, failure.message()};
  }
  if (const auto missing = find_missing_folder(components_, job())) throw OutOfReach(*missing);
  if (failure.cause() == internal::Failure::CAUSE_STORE_AWAY) {
    const std::lock_guard lock(mutex_);
    if (suspending_) return {Ending::kSuspended};
    unreached_path_ = failure.path();
    return {Ending::kOutOfReach, failure.message()};
  }
  if (failure.cause() == internal::Failure::CAUSE_DAMAGED_CHECKPOINT && start_) {
    if (!components_.checkpoints.set_aside(id_, start_->step(), failure.message(),
                                           [this](const std::string& warning) { warn(warning); })) {
      refuse_damaged(id_, start_->step(), failure.message());
    }
    return {Ending::kInterrupted, failure.message()};
  }
  if (failure.cause() == internal::Failure::CAUSE_DEVICE_FAULT || failure.cause() == internal::Failure::CAUSE_RESTART) {
    warn(failure.message());
    const bool is_crash =
        failure.cause() == internal::Failure::CAUSE_DEVICE_FAULT ||
        is_restart_loop(components_.store.endings_since_checkpoint(id_, Ending::kRestarted), failure.message());
    return {is_crash ? Ending::kCrashed : Ending::kRestarted, failure.message()};
  }
  const bool may_pass = to_error_code(failure.code()) == ErrorCode::kUnavailable;
  return {may_pass ? Ending::kCrashed : Ending::kFailed, failure.message()};
}

int64_t Attempt::room_wanted() const {
  const std::vector<v1::Checkpoint> saved = components_.checkpoints.list(id_);
  return std::max(components_.folder.available_bytes(), saved.empty() ? 0 : saved.back().bytes()) + kSpareBytes;
}

void Attempt::decide(const Ending& ending) {
  const auto go_on_later = [&] {
    if (pausing_) return set_paused(job_);
    set_stopped(job_, v1::JOB_STATE_QUEUED, preemption_);
    if (preemption_.empty()) return;
    job_.set_preemptions(job_.preemptions() + 1);
    components_.metrics.count_preemption();
  };
  switch (ending.outcome) {
    case Ending::kFinished: return set_stopped(job_, v1::JOB_STATE_SUCCEEDED, ending.detail);
    case Ending::kFailed: return set_stopped(job_, v1::JOB_STATE_FAILED, ending.detail);
    case Ending::kCancelled: return;
    case Ending::kSuspended:
    case Ending::kRestarted:
    case Ending::kInterrupted: return go_on_later();
    case Ending::kDiskFull:
      return set_stopped(
          job_, v1::JOB_STATE_PAUSED,
          fmt::format("the disk is full ({}); the job goes on {}", ending.detail,
                      pausing_ ? "when it is resumed"
                               : fmt::format("by itself once {} is free", format_bytes(ending.room_wanted))));
    case Ending::kOutOfReach:
      if (!unreached_path_.empty()) {
        return set_stopped(job_, v1::JOB_STATE_PAUSED,
                           fmt::format("{}; the job goes on {}", ending.detail,
                                       pausing_ ? "when it is resumed" : "by itself once that can be read"));
      }
      return set_stopped(
          job_, v1::JOB_STATE_PAUSED,
          fmt::format("{}; the job goes on {} once that is back. If a checkpoint is gone for good, make an "
                      "empty folder in its place and resume, to go on from the one before",
                      ending.detail, pausing_ ? "if it is resumed" : "by itself"));
    case Ending::kCrashed:
      components_.metrics.count_worker_crash();
      if (std::ssize(components_.store.endings_since_checkpoint(id_, Ending::kCrashed)) + 1 >= kMaxCrashes) {
        return set_stopped(job_, v1::JOB_STATE_FAILED,
                           fmt::format("{} attempts made no new checkpoint; {}", kMaxCrashes, ending.detail));
      }
      note(ending.detail.substr(0, ending.detail.find(';')));  // The output's tail is in the log already.
      return go_on_later();
  }
}

bool Attempt::conclude(Ending ending) {
  const std::lock_guard lock(mutex_);
  if (has_ended(job_)) ending = {Ending::kCancelled};
  if (suspending_ && ending.outcome == Ending::kCrashed) ending.outcome = Ending::kInterrupted;
  bool recorded = true;
  try {
    if (ending.outcome == Ending::kDiskFull && !pausing_) ending.room_wanted = room_wanted();
    // Whatever this frees counts towards that room.
    if (ending.outcome == Ending::kDiskFull) components_.folder.data_cache().free_disk();
    if (ending.outcome == Ending::kOutOfReach && !pausing_) ending.room_wanted = 1;
    decide(ending);
    components_.store.end_attempt(job_, ending);
  } catch (const std::exception& error) {
    recorded = false;
    if (ending.outcome != Ending::kCancelled) {
      set_stopped(job_, v1::JOB_STATE_FAILED, fmt::format("{}; the next daemon will queue it again", error.what()));
    }
  }
  components_.metrics.observe_job(job_, extras_);
  note(fmt::format("{} at step {}{}{}", state_name(job_.state()), job_.step(), job_.reason().empty() ? "" : ": ",
                   job_.reason()));
  return recorded;
}

}  // namespace traind
