#pragma once

#include <sys/types.h>

#include <filesystem>
#include <span>

#include "base/file.h"

namespace traind {

// Owns a daemon that lives no longer than this object, or this process, however that ends. It is the `traind` beside
// the running program, in a session of its own so that Ctrl-C does not reach it.
class PrivateDaemon {
 public:
  enum class Mode {
    kRecordsOnly,  // Trains nothing and does not look for GPUs, which can take seconds.
    kIdle,         // Trains nothing.
    kRunsQueue,
  };

  // Returns once the daemon listens. Throws kUnavailable, with the daemon's output, if it does not start.
  PrivateDaemon(const std::filesystem::path& state_directory, Mode mode,
                std::span<const std::filesystem::path> data_roots);
  PrivateDaemon(const PrivateDaemon&) = delete;
  PrivateDaemon& operator=(const PrivateDaemon&) = delete;
  // Stops the daemon, and waits while its running jobs checkpoint.
  ~PrivateDaemon();

 private:
  void stop();

  pid_t pid_ = 0;
  File lifeline_;  // The daemon's standard input: it shuts down when this closes.
  File output_;    // Its standard output and error.
};

}  // namespace traind
