#pragma once

#include <sys/types.h>

#include <chrono>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/cores.h"
#include "base/file.h"
#include "server/launcher/environment.h"

namespace traind {

// A child process in a session of its own, so that a terminal's Ctrl-C does not reach it. It inherits no
// descriptor that is not named here. Destroying this object kills the child and waits for it.
// The kernel also kills the child when the thread that started it ends, and so whenever the daemon dies.
class Process {
 public:
  // The number under which the child finds `channel`.
  static constexpr int kChannelDescriptor = 3;

  // A bare name is looked for on the PATH. `output` becomes its standard output and error.
  Process(std::vector<std::string> command, std::span<const int> cores, const File& output, const File& channel,
          Environment environment = child_environment());
  ~Process();

  // Signals the child's process group. Thread-safe. Does nothing once the child has been reaped.
  void signal(int number);
  // The child's resident memory. Valid only before reap().
  int64_t resident_bytes() const;

  // Kills it unless it has exited. Returns "exited with status 1" or "was killed by SIGSEGV (Segmentation fault)".
  std::string reap();
  // Whether the child exited with status 0. Valid only after reap().
  bool succeeded() const { return status_ == 0; }

 private:
  pid_t pid_ = 0;
  std::mutex mutex_;
  // Set once it is reaped, after which its pid may be another process's.
  std::optional<int> status_;
};

// The two ends of a pipe or a socket pair.
struct Ends {
  File own;
  File child;
};
Ends make_pipe();
Ends make_socket_pair();

// Runs a program to its end, and returns what it printed on both streams. Throws kUnavailable if it is silent for
// `timeout`, or with its output if it fails.
std::string output_of(std::vector<std::string> command, std::chrono::seconds timeout, Environment environment);

}  // namespace traind
