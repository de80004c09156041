#include "server/launcher/process.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <fstream>
#include <system_error>

#include "base/error.h"
#include "base/text.h"

namespace traind {
namespace {

std::vector<char*> pointers_to(std::vector<std::string>& texts) {
  std::vector<char*> pointers(texts.size() + 1);
  for (size_t i = 0; i < texts.size(); ++i) pointers[i] = texts[i].data();
  return pointers;
}

// What a child is started with.
struct Spawn {
  char* const* arguments;
  char* const* environment;
  int output;
  int channel;
  cpu_set_t cores{};
  pid_t parent = ::getpid();
};

// Runs between vfork and exec, so it makes nothing but system calls. It returns only if one fails.
void become(const Spawn& spawn) {
  // The kernel ends even a child that is stopped, or too stuck to notice that its stream has broken.
  if (::prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || ::getppid() != spawn.parent) return;
  if (::setsid() < 0 || ::sched_setaffinity(0, sizeof spawn.cores, &spawn.cores) != 0) return;
  // By way of a copy, as dup2 would leave a descriptor that already has the right number to be closed by exec.
  const int channel = ::fcntl(spawn.channel, F_DUPFD, Process::kChannelDescriptor + 1);
  if (::dup2(spawn.output, STDOUT_FILENO) < 0 || ::dup2(STDOUT_FILENO, STDERR_FILENO) < 0) return;
  if (::dup2(::open("/dev/null", O_RDONLY), STDIN_FILENO) < 0 || ::dup2(channel, Process::kChannelDescriptor) < 0)
    return;
  ::closefrom(Process::kChannelDescriptor + 1);  // Asio sets no CLOEXEC.
  for (int number = 1; number < NSIG; ++number) ::signal(number, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  ::sigprocmask(SIG_SETMASK, &none, nullptr);
  ::execvpe(spawn.arguments[0], spawn.arguments, spawn.environment);
}

// posix_spawn cannot tie a child's life to its parent's, and fork would copy the daemon's mappings.
pid_t start(const Spawn& spawn) {
  volatile int error = 0;
  const pid_t pid = ::vfork();  // NOLINT(bugprone-unsafe-functions)
  if (pid == 0) {
    become(spawn);
    error = errno;
    ::_exit(EXIT_FAILURE);
  }
  if (pid < 0) error = errno;
  if (error == 0) return pid;
  if (pid > 0) ::waitpid(pid, nullptr, 0);
  fail(ErrorCode::kInternal, "cannot start {}: {}", spawn.arguments[0], std::generic_category().message(error));
}

Ends ends_from(int result, const std::array<int, 2>& descriptors) {
  if (result < 0) fail(ErrorCode::kInternal, "cannot connect a process: {}", std::generic_category().message(errno));
  return {{descriptors[0], "child"}, {descriptors[1], "child"}};
}

}  // namespace

Ends make_pipe() {
  std::array<int, 2> descriptors{};
  return ends_from(::pipe2(descriptors.data(), O_CLOEXEC), descriptors);
}

Ends make_socket_pair() {
  std::array<int, 2> descriptors{};
  constexpr int kAsGrpcNeeds = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;
  return ends_from(::socketpair(AF_UNIX, kAsGrpcNeeds, 0, descriptors.data()), descriptors);
}

Process::Process(std::vector<std::string> command, std::span<const int> cores, const File& output, const File& channel,
                 Environment environment) {
  const std::vector<char*> arguments = pointers_to(command);
  const std::vector<char*> entries = pointers_to(environment);
  Spawn spawn{arguments.data(), entries.data(), output.descriptor(), channel.descriptor()};
  for (const int core : cores) CPU_SET(core, &spawn.cores);
  pid_ = start(spawn);
}

Process::~Process() { reap(); }

void Process::signal(int number) {
  const std::lock_guard lock(mutex_);
  if (!status_) ::kill(-pid_, number);
}

int64_t Process::resident_bytes() const {
  int64_t mapped_pages = 0;
  int64_t resident_pages = 0;
  std::ifstream(fmt::format("/proc/{}/statm", pid_)) >> mapped_pages >> resident_pages;
  return resident_pages * ::sysconf(_SC_PAGESIZE);
}

std::string Process::reap() {
  signal(SIGKILL);
  siginfo_t exited{};
  if (!status_)
    TEMP_FAILURE_RETRY(::waitid(P_PID, pid_, &exited, WEXITED | WNOWAIT));  // Unlocked, so signal() does not block.
  const std::lock_guard lock(mutex_);
  if (!status_) ::waitpid(pid_, &status_.emplace(), 0);
  if (WIFEXITED(*status_)) return fmt::format("exited with status {}", WEXITSTATUS(*status_));
  const int signal = WTERMSIG(*status_);
  const char* name = ::sigabbrev_np(signal);
  return name ? fmt::format("was killed by SIG{} ({})", name, ::sigdescr_np(signal))
              : fmt::format("was killed by signal {}", signal);
}

std::string output_of(std::vector<std::string> command, std::chrono::seconds timeout, Environment environment) {
  const std::string name = command[0];
  Ends pipe = make_pipe();
  Process process(std::move(command), allowed_cores(), pipe.child, File::open("/dev/null", O_RDONLY),
                  std::move(environment));
  pipe.child = {};
  std::string printed;
  std::array<char, 4096> buffer;
  for (ssize_t count = 1; count > 0; printed.append(buffer.data(), std::max<ssize_t>(count, 0))) {
    pollfd readable{pipe.own.descriptor(), POLLIN};
    if (TEMP_FAILURE_RETRY(::poll(&readable, 1, static_cast<int>(timeout.count() * 1000))) == 0) {
      fail(ErrorCode::kUnavailable, "{} gave no answer in {} s", name, timeout.count());
    }
    count = TEMP_FAILURE_RETRY(::read(readable.fd, buffer.data(), buffer.size()));
  }
  const std::string end = process.reap();
  if (!process.succeeded()) fail(ErrorCode::kUnavailable, "{} {}: {}", name, end, trimmed(printed));
  return printed;
}

}  // namespace traind
