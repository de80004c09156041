// How an attempt publishes its worker's checkpoints, and waits for their folder.

#include <fmt/format.h>

#include <thread>

#include "base/error.h"
#include "server/job_state.h"
#include "server/scheduler/attempt.h"

namespace traind {
namespace {

using namespace std::chrono_literals;

constexpr auto kRetryInterval = 200ms;
constexpr auto kPatienceWithFolders = 10s;
constexpr std::string_view kAwaitingFolder = "waiting to publish a checkpoint";

}  // namespace

void Attempt::publish(const internal::StagedCheckpoint& staged) {
  // The history must reach a checkpoint before a job can go on from it.
  update(/*commit=*/true, [&] { job_.set_step(std::max(job_.step(), staged.step())); });
  const v1::Job current = job();
  if (has_ended(current)) return;
  try {
    publish_when_in_reach(staged);
  } catch (const OutOfReach&) {
    throw;
  } catch (const std::exception& error) {
    components_.metrics.count_checkpoint_failure();
    fail(is_disk_full(error) ? ErrorCode::kResourceExhausted : ErrorCode::kInternal,
         "the checkpoint of step {} could not be published: {}", staged.step(), error.what());
  }
  components_.checkpoints.prune(id_, current.spec());
  update(/*commit=*/false, [&] {
    extras_.saved_time = Metrics::Clock::now();
    read_best_validation();
  });
}

// While the folder is missing, the worker trains on for a while and is then suspended. Checkpoints that it stages
// meanwhile are published after this one.
void Attempt::publish_when_in_reach(const internal::StagedCheckpoint& staged) {
  const Clock::time_point start = Clock::now();
  while (Clock::now() - start < folder_timeout_) {
    try {
      components_.checkpoints.publish(id_, staged);
      return stop_awaiting_folder();
    } catch (const OutOfReach& error) {
      {
        const std::lock_guard lock(mutex_);
        if (has_ended(job_) || is_killed_) throw;
        if (Clock::now() - start > kPatienceWithFolders && !std::exchange(suspending_, true)) worker_->suspend();
      }
      update(/*commit=*/false,
             [&] { job_.set_reason(as_message(fmt::format("{}: {}", kAwaitingFolder, error.what()))); });
    }
    std::this_thread::sleep_for(kRetryInterval);
  }
  // The folder was probably deleted, and the job must not keep its device from the queue for ever.
  components_.folder.create_job(id_);
  components_.checkpoints.publish(id_, staged);
  warn(fmt::format("the folder of its checkpoints did not come back, so a new one has those from step {} on",
                   staged.step()));
  stop_awaiting_folder();
}

void Attempt::stop_awaiting_folder() {
  update(/*commit=*/false, [&] {
    if (job_.reason().starts_with(kAwaitingFolder)) job_.clear_reason();
  });
}

void Attempt::read_best_validation() {
  const v1::Job stored = components_.store.find(id_).value().job;
  job_.clear_best_validation();
  if (stored.has_best_validation()) *job_.mutable_best_validation() = stored.best_validation();
}

std::optional<std::string> find_missing_folder(const Components& components, const v1::Job& job) {
  std::vector<std::filesystem::path> needed;
  if (job.spec().model().has_onnx()) needed.push_back(components.folder.model(job.id()));
  if (const std::vector<v1::Checkpoint> saved = components.checkpoints.list(job.id()); !saved.empty()) {
    needed.emplace_back(saved.back().path());
  } else if (job.spec().has_resume_from() || job.spec().model().weights().starts_with("job://")) {
    needed.push_back(components.folder.sources() / job.id());
  }
  for (const std::filesystem::path& folder : needed) {
    std::error_code error;
    const std::filesystem::directory_iterator entries(folder, error);
    if (error) return fmt::format("cannot open {}: {}", folder.string(), error.message());
  }
  return std::nullopt;
}

}  // namespace traind
