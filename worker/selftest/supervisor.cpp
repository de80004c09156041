#include "worker/selftest/supervisor.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <system_error>

#include "base/error.h"
#include "base/file.h"

namespace traind::selftest {
namespace {

constexpr size_t kMaxMessageBytes = 16 << 10;

Outcome attempt(const Check& check) {
  try {
    return check.run();
  } catch (const std::exception& error) {
    return {Verdict::kFailed, error.what()};
  }
}

// A process that sends one message for each check, and stops at its first failure.
class Child {
 public:
  explicit Child(std::span<const Check> checks) {
    std::array<int, 2> ends{};
    if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
      throw std::system_error(errno, std::generic_category(), "cannot make a socket");
    }
    messages_ = File(ends[0], "the checking process");
    File parent(ends[1], "the reporting process");
    pid_ = ::fork();
    if (pid_ < 0) throw std::system_error(errno, std::generic_category(), "cannot start a process");
    if (pid_ == 0) serve(checks, parent);
  }
  Child(const Child&) = delete;
  ~Child() {
    if (pid_ > 0) reap();
  }

  Outcome next(std::chrono::seconds limit) {
    pollfd readable{.fd = messages_.descriptor(), .events = POLLIN};
    if (::poll(&readable, 1, static_cast<int>(std::chrono::milliseconds(limit).count())) <= 0) {
      return {Verdict::kFailed, fmt::format("no answer in {} s; if it is only slow, raise --timeout", limit.count())};
    }
    std::array<char, kMaxMessageBytes> message{};
    if (const ssize_t size = ::read(messages_.descriptor(), message.data(), message.size()); size > 0) {
      return {static_cast<Verdict>(message[0]), {message.begin() + 1, message.begin() + size}};
    }
    const int status = reap();
    return {Verdict::kFailed, WIFSIGNALED(status)
                                  ? fmt::format("the process was killed by SIG{}", ::sigabbrev_np(WTERMSIG(status)))
                                  : fmt::format("the process exited with status {}", WEXITSTATUS(status))};
  }

 private:
  [[noreturn]] static void serve(std::span<const Check> checks, File& parent) noexcept {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (const Check& check : checks) {
      const Outcome outcome = attempt(check);
      const std::string message = static_cast<char>(outcome.verdict) + outcome.detail.substr(0, kMaxMessageBytes - 1);
      parent.write(std::as_bytes(std::span(message)));
      if (outcome.verdict == Verdict::kFailed) break;
    }
    std::_Exit(EXIT_SUCCESS);
  }

  int reap() {
    int status = 0;
    ::kill(pid_, SIGKILL);
    ::waitpid(std::exchange(pid_, 0), &status, 0);
    return status;
  }

  File messages_;
  pid_t pid_ = 0;
};

}  // namespace

void run_in_children(std::span<const Check> checks, std::chrono::seconds limit_each, const Listener& listener) {
  while (!checks.empty()) {
    Child child(checks);
    for (Outcome outcome; !checks.empty() && outcome.verdict != Verdict::kFailed; checks = checks.subspan(1)) {
      outcome = child.next(limit_each);
      listener(checks.front(), outcome);
    }
  }
}

void run_in_this_process(std::span<const Check> checks, const Listener& listener) {
  for (const Check& check : checks) listener(check, attempt(check));
}

}  // namespace traind::selftest
