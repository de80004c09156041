#include "client/private_daemon.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <string>
#include <system_error>
#include <vector>

#include "base/error.h"
#include "base/text.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

struct Pipe {
  File read_end;
  File write_end;
};

Pipe make_pipe() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0)
    throw std::system_error(errno, std::generic_category(), "cannot make a pipe");
  return {File(ends[0], "pipe"), File(ends[1], "pipe")};
}

pid_t spawn(std::vector<std::string> arguments, const File& input, const File& output) {
  std::vector<char*> argv(arguments.size() + 1);
  for (size_t i = 0; i < arguments.size(); ++i) argv[i] = arguments[i].data();

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input.descriptor(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output.descriptor(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output.descriptor(), STDERR_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  pid_t pid = 0;
  const int error = posix_spawn(&pid, argv[0], &actions, &attributes, argv.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    fail(ErrorCode::kUnavailable, "no daemon is running, and {} does not start: {}", arguments[0],
         std::generic_category().message(error));
  }
  return pid;
}

// Appends the pipe's next bytes to `text`. Returns false at the end of the stream.
bool read_more(const File& pipe, std::string& text) {
  std::array<char, 4096> buffer{};
  const ssize_t count = TEMP_FAILURE_RETRY(::read(pipe.descriptor(), buffer.data(), buffer.size()));
  if (count > 0) text.append(buffer.data(), count);
  return count > 0;
}

}  // namespace

PrivateDaemon::PrivateDaemon(const fs::path& state_directory, Mode mode, std::span<const fs::path> data_roots) {
  std::vector<std::string> arguments{fs::read_symlink("/proc/self/exe").replace_filename("traind"), "--private",
                                     mode == Mode::kRunsQueue ? "queue" : "idle", "--state-dir",
                                     fs::absolute(state_directory)};
  if (mode == Mode::kRecordsOnly) arguments.insert(arguments.end(), {"--devices", "cpu"});
  for (const fs::path& root : data_roots) arguments.insert(arguments.end(), {"--data-root", root.string()});
  {
    Pipe input = make_pipe();
    Pipe output = make_pipe();
    pid_ = spawn(std::move(arguments), input.read_end, output.write_end);
    lifeline_ = std::move(input.write_end);
    output_ = std::move(output.read_end);
  }
  std::string said = "\n";
  while (read_more(output_, said)) {
    if (said.find("\nready\n") != std::string::npos) return;
  }
  stop();
  fail(ErrorCode::kUnavailable, "no daemon is running, and a private one did not start:{}", trimmed(said));
}

PrivateDaemon::~PrivateDaemon() { stop(); }

void PrivateDaemon::stop() {
  lifeline_ = File();
  TEMP_FAILURE_RETRY(::waitpid(pid_, nullptr, 0));
}

}  // namespace traind
