#include <fcntl.h>

#include <array>
#include <atomic>
#include <fstream>
#include <thread>

#include "base/error.h"
#include "base/host.h"
#include "server/launcher/environment.h"
#include "server/launcher/preempted.h"
#include "server/launcher/rank_group.h"
#include "server/launcher/slurm.h"
#include "server/launcher/slurm_resources.h"
#include "server/log.h"

namespace traind {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using internal::DaemonMessage;

constexpr auto kLogInterval = 200ms;
// Others share Slurm's controller, so polling backs off to this interval.
constexpr auto kLongestPollInterval = 10s;
constexpr auto kExitGrace = 4s;
// A node that is stuck in its epilog must not hold a job for ever.
constexpr auto kLongestEpilog = 10min;
// Ranks send a heartbeat every second, unless Slurm has suspended them.
constexpr auto kSuspectSilence = 1500ms;
// Slurm may send it up to a minute earlier still.
constexpr const char* kSignalBeforeTimeLimit = "--signal=USR1@60";

// Its arguments are the worker's command. Slurm need not confine a task to its cores, so OpenMP is told.
constexpr std::string_view kScript = R"(#!/bin/sh
export OMP_NUM_THREADS="$SLURM_CPUS_PER_TASK"
exec srun --kill-on-bad-exit=1 --distribution=block --cpus-per-task="$SLURM_CPUS_PER_TASK" "$@"
)";

std::string job_name(const fs::path& folder) { return "traind-" + folder.filename().string(); }

// The folder is removed only once its Slurm job is cancelled. If that fails, the next daemon finds the folder and tries
// again.
void cancel_and_forget(const fs::path& folder) {
  try {
    slurm::cancel_by_name(job_name(folder));
    fs::remove_all(folder);
  } catch (const std::exception& error) {
    log_warning("cannot cancel the Slurm job {}: {}", job_name(folder), error.what());
  }
}

// Slurm replaces "%j" and the like in the name of a job's output.
std::string as_file_pattern(const std::string& path) {
  std::string pattern;
  for (const char letter : path) pattern.append(letter == '%' ? 2 : 1, letter);
  return pattern;
}

void write_private_file(const fs::path& path, std::string_view text) {
  File::open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600).write(std::as_bytes(std::span(text)));
}

// One Slurm job. A thread submits it, watches it while any rank is not heard from, and passes on its log.
class Allocation final : public Processes {
 public:
  using Submit = std::function<std::string()>;

  Allocation(fs::path folder, const Submit& submit, std::shared_ptr<Router> router, Launcher::Output output)
      : folder_(std::move(folder)),
        router_(std::move(router)),
        output_(std::move(output)),
        watcher_([this, submit](const std::stop_token& stop) { watch(submit, stop); }) {}

  ~Allocation() override {
    watcher_ = {};
    cancel_and_forget(folder_);
  }

  std::optional<std::string> delay() override {
    const std::lock_guard lock(mutex_);
    if (router_->attached_count() == 0) return delay_;
    if (!is_suspended_ || router_->silence() < kSuspectSilence) return std::nullopt;
    return "Slurm has suspended it for another job";
  }

  // The ranks exit as their streams end. Slurm is told in wait().
  void kill() override { is_killed_ = is_exit_expected_ = true; }
  void expect_exit() override { is_exit_expected_ = true; }

  ProcessExit wait(int /*rank*/) override {
    watcher_ = {};
    if (id_.empty()) fail(ErrorCode::kFailedPrecondition, "Slurm did not take the job: {}", refusal_);
    const std::string state = await_end();
    relay_log();
    if (state == "CANCELLED" && !is_exit_expected_) {
      fail(ErrorCode::kFailedPrecondition,
           "its Slurm job {} was cancelled outside traind; resume the job to go on from its last checkpoint", id_);
    }
    if (state == "PREEMPTED" && !is_exit_expected_) {
      output_(fmt::format("traind: Slurm preempted its job {}\n", id_));
      throw PreemptedByCluster(fmt::format("Slurm preempted its job {}", id_));
    }
    return {fmt::format("was lost, and Slurm job {} is {}", id_, state.empty() ? "gone" : state), output_tail_};
  }

 private:
  void watch(const Submit& submit, const std::stop_token& stop) {
    try {
      id_ = submit();
    } catch (const std::exception& error) {
      refusal_ = error.what();
      return router_->close();
    }
    output_(fmt::format("traind: submitted as Slurm job {}\n", id_));
    const Clock::time_point start = Clock::now();
    std::condition_variable_any never;
    for (Clock::time_point next_poll = start; !stop.stop_requested(); relay_log()) {
      const bool lacks_news = router_->attached_count() < router_->ranks() || router_->silence() > kSuspectSilence;
      if (!lacks_news) is_suspended_ = false;
      if (const Clock::time_point now = Clock::now(); lacks_news && now >= next_poll) {
        poll();
        next_poll = now + std::clamp<Clock::duration>((now - start) / 10, 1s, kLongestPollInterval);
      }
      std::unique_lock lock(mutex_);
      never.wait_for(lock, stop, kLogInterval, [] { return false; });
    }
  }

  void poll() {
    std::optional<std::string> delay;
    try {
      const slurm::JobState state = slurm::state_of(id_);
      if (state.is_waiting()) delay = fmt::format("waiting for Slurm to start job {} ({})", id_, state.reason);
      is_suspended_ = state.name == "SUSPENDED";
      const bool lacks_ranks = router_->attached_count() < router_->ranks();
      if (state.has_ended() || (state.name == "COMPLETING" && lacks_ranks)) router_->close();
    } catch (const Error& error) {
      delay = fmt::format("waiting for news of Slurm job {}: {}", id_, error.what());
    }
    const std::lock_guard lock(mutex_);
    delay_ = std::move(delay);
  }

  // Returns the last state that was seen. Until the nodes' epilogs have run, Slurm says only "COMPLETING", whether the
  // job was cancelled, was preempted or failed.
  std::string await_end() const {
    const Clock::time_point start = Clock::now();
    try {
      if (is_killed_) slurm::cancel_by_name(job_name(folder_));
      while (true) {
        const slurm::JobState state = slurm::state_of(id_);
        const Clock::time_point now = Clock::now();
        const bool awaits_epilog = state.name == "COMPLETING" && !is_exit_expected_ && now - start < kLongestEpilog;
        if (state.has_ended() || (!awaits_epilog && now - start > kExitGrace)) return state.name;
        const Clock::time_point next_poll = now + std::min<Clock::duration>((now - start) / 10, kLongestPollInterval);
        do {
          std::this_thread::sleep_for(kLogInterval);
        } while (Clock::now() < next_poll && !is_exit_expected_);
      }
    } catch (const Error& error) {
      return fmt::format("out of reach ({})", error.what());
    }
  }

  // Reopens the log each time, as only that makes NFS show what other machines have written.
  void relay_log() {
    std::ifstream log(folder_ / "log", std::ios::binary);
    log.seekg(relayed_bytes_);
    for (std::array<char, 1 << 16> buffer; log.read(buffer.data(), buffer.size()).gcount() > 0;) {
      const std::string_view text(buffer.data(), log.gcount());
      relayed_bytes_ += log.gcount();
      output_(text);
      keep_output_tail(output_tail_, text);
    }
  }

  const fs::path folder_;
  const std::shared_ptr<Router> router_;
  const Launcher::Output output_;
  std::atomic<bool> is_killed_ = false;
  std::atomic<bool> is_exit_expected_ = false;
  std::atomic<bool> is_suspended_ = false;
  std::mutex mutex_;
  std::optional<std::string> delay_ = "waiting for Slurm to take the job";

  // Only the watcher thread uses these, until it is joined.
  std::string id_;
  std::string refusal_;
  std::streamoff relayed_bytes_ = 0;
  std::string output_tail_;
  std::jthread watcher_;
};

// Where other machines find a server that listens on `host`.
std::string name_for_others(const std::string& host) {
  return host == "0.0.0.0" || host == "[::]" ? host_name() : host;
}

class SlurmLauncher final : public Launcher {
 public:
  SlurmLauncher(fs::path program, std::chrono::milliseconds hang_timeout, SlurmOptions options, fs::path folder)
      : program_(std::move(program)),
        hang_timeout_(hang_timeout),
        options_(std::move(options)),
        folder_(std::move(folder)),
        worker_server_(options_.listen),
        address_{name_for_others(options_.listen.host), worker_server_.port()} {
    fs::create_directories(folder_);
    for (const fs::path& left : std::vector(fs::directory_iterator(folder_), {})) cancel_and_forget(left);
    log_info("jobs train through Slurm, and their ranks reach this daemon at {}", address_.text());
  }

  std::unique_ptr<Worker> launch(DaemonMessage task, const v1::Device& device, Output output) override {
    return local_->launch(std::move(task), device, std::move(output));
  }

  std::unique_ptr<Worker> launch_ranks(std::vector<DaemonMessage> tasks, Output output) override {
    const internal::TrainTask first = tasks.front().train();
    const fs::path folder = folder_ / fs::path(first.staging_folder()).filename();
    fs::create_directories(folder);
    for (int rank = 0; DaemonMessage& task : tasks) {  // Slurm gives each rank a device to itself.
      task.mutable_train()->set_device_lock_file(folder / fmt::format("{}.lock", rank++));
    }
    const auto router = std::make_shared<Router>(std::move(tasks));
    // Slurm shows a job's arguments to everyone and stores its environment, so secrets go into files.
    write_private_file(folder / "ticket", worker_server_.expect(router));
    std::string secrets;
    for (const std::string& entry : rank_secrets()) secrets += entry + '\0';
    write_private_file(folder / "secrets", secrets);
    write_private_file(folder / "job.sh", kScript);

    const auto submit = [this, first, folder] {
      std::vector<std::string> arguments = slurm::resources_for(first, options_.sbatch_options);
      arguments.emplace_back(kSignalBeforeTimeLimit);
      arguments.insert(arguments.end(), options_.sbatch_options.begin(), options_.sbatch_options.end());
      arguments.insert(arguments.end(), {"--job-name=" + job_name(folder), "--no-requeue", "--chdir=" + folder.string(),
                                         "--output=" + as_file_pattern(folder / "log"), folder / "job.sh", program_,
                                         "--daemon", address_.text(), "--ticket-file", folder / "ticket"});
      return slurm::submit(arguments);
    };
    return make_rank_group(router, std::make_unique<Allocation>(folder, submit, router, std::move(output)),
                           hang_timeout_);
  }

 private:
  const fs::path program_;
  const std::chrono::milliseconds hang_timeout_;
  const SlurmOptions options_;
  const fs::path folder_;
  const std::unique_ptr<Launcher> local_ = make_local_launcher(program_, hang_timeout_);
  WorkerServer worker_server_;
  const Address address_;
};

}  // namespace

std::unique_ptr<Launcher> make_slurm_launcher(fs::path program, std::chrono::milliseconds hang_timeout,
                                              SlurmOptions options, fs::path folder) {
  return std::make_unique<SlurmLauncher>(std::move(program), hang_timeout, std::move(options), std::move(folder));
}

}  // namespace traind
