#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/address.h"
#include "traind/internal/worker.pb.h"

namespace traind {

// A handle to one worker with one task, or to all ranks of a job. For ranks it delivers rank 0's messages, the other
// ranks' progress and warnings, and one outcome. Destroying it kills the processes and waits for them. One thread calls
// receive() and wait(); any thread may call suspend() and kill().
class Worker {
 public:
  virtual ~Worker() = default;

  // The next message, if one comes soon; this waits at most `timeout`, and may return sooner. Messages are taken from
  // the worker as they arrive, so a slow caller does not slow it. A worker that hangs meanwhile is killed, and wait()
  // says so.
  virtual std::optional<internal::WorkerMessage> receive(std::chrono::milliseconds timeout) = 0;
  // True once its stream has ended and every message has been received.
  virtual bool hung_up() const = 0;

  // Answers the worker's Need: the memory that it asked for is now reserved.
  virtual void grant() = 0;
  virtual void suspend() = 0;
  // Sends an urgent Suspend, also after suspend().
  virtual void suspend_urgently() { suspend(); }
  virtual void kill() = 0;

  // resident_bytes() and set_stopped() work only for a worker on this machine. set_stopped() sends SIGSTOP or SIGCONT,
  // and a stopped worker can still be killed.
  virtual int64_t resident_bytes() const = 0;
  virtual void set_stopped(bool stopped) = 0;

  // Gives the worker a moment to exit, then kills it. Returns how it ended and the tail of its output, as text to
  // follow "the worker". Throws if Slurm refused or cancelled the job.
  virtual std::string wait() = 0;
};

// Starts workers. Thread-safe. It must outlive the workers that it starts.
class Launcher {
 public:
  // Called from another thread with what the worker prints, until the Worker is destroyed.
  using Output = std::function<void(std::string_view)>;

  virtual ~Launcher() = default;

  // Starts one worker on this machine.
  virtual std::unique_ptr<Worker> launch(internal::DaemonMessage task, const v1::Device& device, Output output) = 0;
  // Takes a TrainTask for each rank. All are started, or none.
  virtual std::unique_ptr<Worker> launch_ranks(std::vector<internal::DaemonMessage> tasks, Output output) = 0;
};

inline constexpr std::chrono::seconds kUsualHangTimeout{60};

// The launcher runs `program` as a child process on the device's cores. See Watchdog for `hang_timeout`.
std::unique_ptr<Launcher> make_local_launcher(std::filesystem::path program,
                                              std::chrono::milliseconds hang_timeout = kUsualHangTimeout);

struct SlurmOptions {
  // Where the ranks reach the daemon.
  Address listen;
  // Extra options for sbatch. They come after traind's own for nodes, cores and memory, and so override them.
  std::vector<std::string> sbatch_options;
};

// Trains through Slurm, and runs all other workers here. The nodes must see `program` and `folder`, which is this
// launcher's own. It first cancels the Slurm jobs that an earlier daemon left.
std::unique_ptr<Launcher> make_slurm_launcher(std::filesystem::path program, std::chrono::milliseconds hang_timeout,
                                              SlurmOptions options, std::filesystem::path folder);

}  // namespace traind
