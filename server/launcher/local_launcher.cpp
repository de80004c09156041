#include <unistd.h>

#include <array>
#include <csignal>
#include <future>

#include "base/error.h"
#include "server/launcher/process.h"
#include "server/launcher/rank_group.h"

namespace traind {
namespace {

using namespace std::chrono_literals;
using internal::DaemonMessage;

constexpr auto kExitGrace = 2s;

// A CPU quota limits time and reserves no core. If every container on a host took the first cores, they would all meet
// there. So under a quota, only the number of a device's cores counts.
std::vector<int> affinity_for(const v1::Device& device) {
  std::vector<int> allowed = allowed_cores();
  if (usable_cores() < std::ssize(allowed)) return allowed;
  return {device.cores().begin(), device.cores().end()};
}

// One worker, and the thread that passes on what it prints.
class Child {
 public:
  Child(std::vector<std::string> command, const v1::Device& device, const File& channel, Ends pipe,
        const Launcher::Output& output, const std::function<void()>& on_exit)
      : process_(std::move(command), affinity_for(device), pipe.child, channel,
                 worker_environment(device.cores_size())),
        output_tail_(std::async(std::launch::async, relay, std::move(pipe.own), output, on_exit)) {}
  ~Child() { kill(); }

  void kill() { process_.signal(SIGKILL); }
  void set_stopped(bool stopped) { process_.signal(stopped ? SIGSTOP : SIGCONT); }
  int64_t resident_bytes() const { return process_.resident_bytes(); }

  Processes::ProcessExit wait(std::chrono::steady_clock::time_point deadline) {
    output_tail_.wait_until(deadline);
    return {process_.reap(), output_tail_.get()};
  }

 private:
  // The pipe closes when the process exits.
  static std::string relay(const File& printed, const Launcher::Output& output, const std::function<void()>& on_exit) {
    std::string output_tail;
    std::array<char, 1 << 16> buffer;
    ssize_t count = 0;
    while ((count = TEMP_FAILURE_RETRY(::read(printed.descriptor(), buffer.data(), buffer.size()))) > 0) {
      const std::string_view text(buffer.data(), count);
      output(text);
      keep_output_tail(output_tail, text);
    }
    on_exit();
    return output_tail;
  }

  Process process_;
  std::future<std::string> output_tail_;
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

  ProcessExit wait(int rank) override {
    const auto deadline = std::chrono::steady_clock::now() + kExitGrace;
    std::vector<ProcessExit> exits;
    exits.reserve(by_rank.size());
    for (Child& child : by_rank) exits.push_back(child.wait(deadline));
    return exits[rank];
  }

  std::deque<Child> by_rank;
};

// Its gRPC server has no port: workers reach it only through socket pairs made here.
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
    const auto router = std::make_shared<Router>(std::move(tasks));
    const std::string secret = worker_server_.expect(router);
    auto owned = std::make_unique<Children>();
    Children& children = *owned;
    std::unique_ptr<Worker> group =
        make_rank_group(router, std::move(owned), hang_timeout_);  // Kills all if one cannot start.
    for (int rank = 0; rank < router->ranks(); ++rank) {
      const Ends channel = make_socket_pair();
      worker_server_.serve(channel.own);
      std::vector<std::string> command{program_, "--channel-fd", std::to_string(Process::kChannelDescriptor),
                                       "--ticket", fmt::format("{}.{}", secret, rank)};
      children.by_rank.emplace_back(std::move(command), devices[rank], channel.child, make_pipe(), output,
                                    [router, rank] { router->mark_exited(rank); });
    }
    return group;
  }

  const std::filesystem::path program_;
  const std::chrono::milliseconds hang_timeout_;
  WorkerServer worker_server_;
};

}  // namespace

std::unique_ptr<Launcher> make_local_launcher(std::filesystem::path program, std::chrono::milliseconds hang_timeout) {
  return std::make_unique<LocalLauncher>(std::move(program), hang_timeout);
}

}  // namespace traind
