#pragma once

#include "server/launcher/launcher.h"
#include "server/launcher/router.h"

namespace traind {

// The processes of one launch, wherever they run. Destroying it ends them.
class Processes {
 public:
  virtual ~Processes() = default;

  // Why the processes have not been started yet or are suspended, or nothing while they run.
  virtual std::optional<std::string> delay() { return std::nullopt; }

  // Thread-safe, and does not wait.
  virtual void kill() = 0;

  // Thread-safe. The work is done, or the daemon has asked for a stop, so wait() need not learn why they ended.
  virtual void expect_exit() {}

  // See the methods of the same names in Worker.
  virtual int64_t resident_bytes() const { return 0; }
  virtual void set_stopped(bool /*stopped*/) {}

  struct ProcessExit {
    std::string end;  // "exited with status 1".
    std::string output_tail;
  };

  // Gives the processes a moment to exit, then kills them. Returns how `rank` ended. Throws if the launch failed in a
  // way that a retry would not fix, and PreemptedByCluster if it was preempted.
  virtual ProcessExit wait(int rank) = 0;
};

// Presents all ranks as one Worker. When a rank fails, dies or hangs, all are ended, and the outcome names the rank
// that caused it. See Watchdog for `hang_timeout`.
std::unique_ptr<Worker> make_rank_group(std::shared_ptr<Router> router, std::unique_ptr<Processes> processes,
                                        std::chrono::milliseconds hang_timeout);

// Appends `printed` to `tail` and keeps only the last KiB, in whole lines if possible.
void keep_output_tail(std::string& tail, std::string_view printed);

}  // namespace traind
