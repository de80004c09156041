#pragma once

#include <sys/types.h>

#include <chrono>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/file.h"

namespace traind {

// A child process in a session of its own, out of the reach of a terminal's Ctrl-C. It inherits neither the daemon's
// token nor any descriptor that is not named here. Destroying this object kills it and waits for it.
// So does the end of the thread that made it, and thus of the daemon, however that comes.
class Process {
 public:
  // The number under which the child finds `channel`.
  static constexpr int kChannelDescriptor = 3;

  // A bare name is looked for on the PATH. `output` becomes its standard output and error.
  Process(std::vector<std::string> command, std::span<const int> cores, const File& output, const File& channel);
  ~Process();

  // Thread-safe, and harmless once it has gone.
  void signal(int number);
  // Until it is reaped.
  int64_t resident_bytes() const;

  // Kills it unless it has exited. Returns "exited with status 1" or "was killed by SIGSEGV (Segmentation fault)".
  std::string reap();
  // After reap().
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

// Runs a program to its end, and returns what it printed on both streams. Throws kUnavailable, with that, if it fails
// or is silent for `timeout`.
std::string output_of(std::vector<std::string> command, std::chrono::seconds timeout);

// The cores that the calling thread may run on.
std::vector<int> allowed_cores();

}  // namespace traind
