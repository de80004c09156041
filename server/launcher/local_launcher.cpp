#include <unistd.h>

#include <array>
#include <csignal>
#include <future>

#include "base/error.h"
#include "server/launcher/gang.h"
#include "server/launcher/process.h"

namespace traind {
namespace {

using namespace std::chrono_literals;
using internal::DaemonMessage;

constexpr auto kExitGrace = 2s;

// One worker, and the thread that passes on what it prints.
class Child {
 public:
  Child(std::vector<std::string> command, const v1::Device& device, const File& channel, Ends pipe,
        const Launcher::Output& output, const std::function<void()>& on_exit)
      : process_(std::move(command), std::span(device.cores().data(), device.cores_size()), pipe.child, channel),
        last_words_(std::async(std::launch::async, relay, std::move(pipe.own), output, on_exit)) {}
  ~Child() { kill(); }

  void kill() { process_.signal(SIGKILL); }
  void set_stopped(bool stopped) { process_.signal(stopped ? SIGSTOP : SIGCONT); }
  int64_t resident_bytes() const { return process_.resident_bytes(); }

  Processes::Fate wait(std::chrono::steady_clock::time_point deadline) {
    last_words_.wait_until(deadline);
    return {process_.reap(), last_words_.get()};
  }

 private:
  // The pipe closes when the process exits.
  static std::string relay(const File& printed, const Launcher::Output& output, const std::function<void()>& on_exit) {
    std::string last_words;
    std::array<char, 1 << 16> buffer;
    ssize_t count = 0;
    while ((count = TEMP_FAILURE_RETRY(::read(printed.descriptor(), buffer.data(), buffer.size()))) > 0) {
      const std::string_view text(buffer.data(), count);
      output(text);
      keep_last_words(last_words, text);
    }
    on_exit();
    return last_words;
  }

  Process process_;
  std::future<std::string> last_words_;
};

struct Children final : Processes {
  void kill() override {
    for (Child& child : by_rank) child.kill();
  }

  int64_t resident_bytes() const override {
    int64_t bytes = 0;
    for (const Child& child : by_rank) bytes += child.resident_bytes();
    return bytes;
  }

  void set_stopped(bool stopped) override {
    for (Child& child : by_rank) child.set_stopped(stopped);
  }

  Fate wait(int rank) override {
    const auto deadline = std::chrono::steady_clock::now() + kExitGrace;
    std::vector<Fate> fates;
    fates.reserve(by_rank.size());
    for (Child& child : by_rank) fates.push_back(child.wait(deadline));
    return fates[rank];
  }

  std::deque<Child> by_rank;
};

// The only way to its server is a socket pair made here.
class LocalLauncher final : public Launcher {
 public:
  LocalLauncher(std::filesystem::path program, std::chrono::milliseconds hang_timeout)
      : program_(std::move(program)), hang_timeout_(hang_timeout) {}

  std::unique_ptr<Worker> launch(DaemonMessage task, const v1::Device& device, Output output) override {
    return start({std::move(task)}, {device}, output);
  }

  std::unique_ptr<Worker> launch_ranks(std::vector<DaemonMessage> tasks, Output output) override {
    std::vector<v1::Device> devices(tasks.size());
    std::ranges::transform(tasks, devices.begin(), [](const DaemonMessage& task) { return task.train().device(); });
    return start(std::move(tasks), devices, output);
  }

 private:
  std::unique_ptr<Worker> start(std::vector<DaemonMessage> tasks, const std::vector<v1::Device>& devices,
                                const Output& output) {
    const auto board = std::make_shared<Switchboard>(std::move(tasks));
    const std::string secret = reception_.expect(board);
    auto owned = std::make_unique<Children>();
    Children& children = *owned;
    std::unique_ptr<Worker> gang =
        make_gang(board, std::move(owned), hang_timeout_);  // It ends them if one cannot start.
    for (int rank = 0; rank < board->ranks(); ++rank) {
      const Ends channel = make_socket_pair();
      reception_.serve(channel.own);
      std::vector<std::string> command{program_, "--channel-fd", std::to_string(Process::kChannelDescriptor),
                                       "--ticket", fmt::format("{}.{}", secret, rank)};
      children.by_rank.emplace_back(std::move(command), devices[rank], channel.child, make_pipe(), output,
                                    [board, rank] { board->mark_exited(rank); });
    }
    return gang;
  }

  const std::filesystem::path program_;
  const std::chrono::milliseconds hang_timeout_;
  Reception reception_;
};

}  // namespace

std::unique_ptr<Launcher> make_local_launcher(std::filesystem::path program, std::chrono::milliseconds hang_timeout) {
  return std::make_unique<LocalLauncher>(std::move(program), hang_timeout);
}

}  // namespace traind
