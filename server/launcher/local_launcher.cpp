#include <fcntl.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "base/text.h"
#include "server/launcher/launcher.h"
#include "server/launcher/process.h"
#include "server/launcher/watchdog.h"
#include "server/strings.h"
#include "traind/internal/worker.grpc.pb.h"

namespace traind {
namespace {

using namespace std::chrono_literals;
using internal::DaemonMessage;
using internal::WorkerMessage;
using Stream = grpc::ServerReaderWriter<DaemonMessage, WorkerMessage>;

constexpr auto kExitGrace = 2s;
constexpr size_t kLastWordsBytes = 1024;
// The most time that one wait counts against a worker, which is not to blame if the daemon itself was stopped.
constexpr auto kListenInterval = 500ms;

bool is_outcome(const WorkerMessage& message) {
  return message.has_plan() || message.has_probe() || message.has_finished() || message.has_failure() ||
         message.has_evaluation() || message.has_profile();
}

int checked(int result) {
  if (result < 0) fail(ErrorCode::kInternal, "cannot connect a worker: {}", std::generic_category().message(errno));
  return result;
}

// The two ends of a pipe or a socket pair.
struct Ends {
  explicit Ends(std::array<int, 2> descriptors) : daemon(descriptors[0], "worker"), worker(descriptors[1], "worker") {}
  File daemon;
  File worker;
};

Ends make_pipe() {
  std::array<int, 2> descriptors{};
  checked(::pipe2(descriptors.data(), O_CLOEXEC));
  return Ends(descriptors);
}

Ends make_socket_pair() {
  std::array<int, 2> descriptors{};
  checked(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, descriptors.data()));  // As gRPC needs.
  return Ends(descriptors);
}

// What a Worker shares with the call that serves its stream.
class Link {
 public:
  explicit Link(DaemonMessage task) : task_(std::move(task)) {}

  // Sends the task, then takes messages until the outcome or the stream's end.
  void serve(Stream& stream) {
    update([&] { attached_ = true; });
    stream.Write(task_);
    update([&] {
      stream_ = &stream;
      send_orders();
    });
    bool ended = false;
    for (WorkerMessage message; !ended && stream.Read(&message);) {
      ended = is_outcome(message);
      update([&] { messages_.push_back(std::move(message)); });
    }
    update([&] {
      stream_ = nullptr;
      served_ = true;
    });
  }

  // It follows the task.
  void send(const DaemonMessage& order) {
    update([&] {
      orders_.push_back(order);
      send_orders();
    });
  }

  void mark_exited() {
    update([&] { exited_ = true; });
  }

  void wait_for_exit(std::chrono::milliseconds timeout) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, timeout, [&] { return exited_; });
  }

  std::optional<WorkerMessage> receive(std::chrono::milliseconds timeout) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, timeout, [&] { return !messages_.empty() || closed(); });
    if (messages_.empty()) return std::nullopt;
    WorkerMessage message = std::move(messages_.front());
    messages_.pop_front();
    return message;
  }

  bool drained() {
    const std::lock_guard lock(mutex_);
    return messages_.empty() && closed();
  }

 private:
  void update(const std::function<void()>& change) {
    const std::lock_guard lock(mutex_);
    change();
    changed_.notify_all();
  }

  bool closed() const { return attached_ ? served_ : exited_; }

  void send_orders() {
    for (; stream_ != nullptr && !orders_.empty(); orders_.pop_front()) stream_->Write(orders_.front());
  }

  const DaemonMessage task_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<WorkerMessage> messages_;
  Stream* stream_ = nullptr;  // Set while it may be written to.
  std::deque<DaemonMessage> orders_;
  bool attached_ = false;
  bool served_ = false;
  bool exited_ = false;
};

class LocalWorker final : public Worker {
 public:
  LocalWorker(std::shared_ptr<Link> link, std::vector<std::string> command, const v1::Device& device,
              const File& channel, Ends pipe, Launcher::Output output, std::chrono::milliseconds hang_timeout)
      : link_(std::move(link)),
        watchdog_(hang_timeout),
        process_(std::move(command), std::span(device.cores().data(), device.cores_size()), pipe.worker, channel),
        relay_([this, printed = std::move(pipe.daemon), output = std::move(output)] { relay(printed, output); }) {}
  ~LocalWorker() override { process_.kill(); }

  std::optional<WorkerMessage> receive(std::chrono::milliseconds timeout) override {
    using Clock = std::chrono::steady_clock;
    const Clock::time_point start = Clock::now();
    std::optional<WorkerMessage> message = link_->receive(std::min(timeout, kListenInterval));
    const Clock::duration waited = std::min<Clock::duration>(Clock::now() - start, kListenInterval);
    if (!hang_) hang_ = watchdog_.pass(waited);
    if (hang_) kill();
    if (message) watchdog_.hear(*message);
    if (message && message->has_heartbeat()) message.reset();
    return message;
  }

  void grant() override {
    DaemonMessage order;
    order.mutable_grant();
    link_->send(order);
  }

  void suspend() override {
    DaemonMessage order;
    order.mutable_suspend();
    link_->send(order);
  }

  bool hung_up() const override { return link_->drained(); }
  void kill() override { process_.kill(); }

  std::string wait() override {
    link_->wait_for_exit(kExitGrace);
    const std::string fate = hang_.value_or(process_.reap());
    relay_.join();
    const std::string words = trimmed(last_words_);
    return words.empty() ? fate : fmt::format("{}; its last words: {}", fate, words);
  }

 private:
  // The pipe closes when the process exits.
  void relay(const File& printed, const Launcher::Output& output) {
    std::array<char, 1 << 16> buffer;
    ssize_t count = 0;
    while ((count = TEMP_FAILURE_RETRY(::read(printed.descriptor(), buffer.data(), buffer.size()))) > 0) {
      const std::string_view text(buffer.data(), count);
      output(text);
      last_words_ += text;
      if (last_words_.size() > kLastWordsBytes) {
        const size_t cut = last_words_.size() - kLastWordsBytes;
        const size_t line_end = last_words_.find('\n', cut);
        last_words_.erase(0, line_end < last_words_.size() - 1 ? line_end + 1 : cut);
      }
    }
    link_->mark_exited();
  }

  std::shared_ptr<Link> link_;
  Watchdog watchdog_;
  std::optional<std::string> hang_;
  Process process_;
  std::string last_words_;  // The relay's, until it is joined.
  std::jthread relay_;
};

// Its gRPC server has no port: the only way in is a socket pair made here.
class LocalLauncher final : public Launcher, private internal::Supervisor::Service {
 public:
  LocalLauncher(std::filesystem::path program, std::chrono::milliseconds hang_timeout)
      : program_(std::move(program)),
        hang_timeout_(hang_timeout),
        server_(grpc::ServerBuilder().RegisterService(this).BuildAndStart()) {}
  ~LocalLauncher() override { server_->Shutdown(std::chrono::system_clock::now()); }

  std::unique_ptr<Worker> launch(DaemonMessage task, const v1::Device& device, Output output) override {
    const std::string ticket = random_name(24);
    auto link = std::make_shared<Link>(std::move(task));
    {
      const std::lock_guard lock(mutex_);
      std::erase_if(expected_, [](const auto& entry) { return entry.second.expired(); });
      expected_[ticket] = link;
    }
    const Ends channel = make_socket_pair();
    // gRPC closes the descriptor that it is given.
    grpc::AddInsecureChannelFromFd(server_.get(), checked(::fcntl(channel.daemon.descriptor(), F_DUPFD_CLOEXEC, 0)));
    std::vector<std::string> command{program_, "--channel-fd", std::to_string(Process::kChannelDescriptor), "--ticket",
                                     ticket};
    return std::make_unique<LocalWorker>(std::move(link), std::move(command), device, channel.worker, make_pipe(),
                                         std::move(output), hang_timeout_);
  }

 private:
  grpc::Status Attach(grpc::ServerContext* /*context*/, Stream* stream) override {
    WorkerMessage first;
    const std::shared_ptr<Link> link = stream->Read(&first) ? redeem(first.hello().ticket()) : nullptr;
    if (!link) return {grpc::UNAUTHENTICATED, "no worker is expected with this ticket"};
    link->serve(*stream);
    return grpc::Status::OK;
  }

  std::shared_ptr<Link> redeem(const std::string& ticket) {
    const std::lock_guard lock(mutex_);
    const auto entry = expected_.extract(ticket);
    return entry ? entry.mapped().lock() : nullptr;
  }

  const std::filesystem::path program_;
  const std::chrono::milliseconds hang_timeout_;
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<Link>> expected_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

std::unique_ptr<Launcher> make_local_launcher(std::filesystem::path program, std::chrono::milliseconds hang_timeout) {
  return std::make_unique<LocalLauncher>(std::move(program), hang_timeout);
}

}  // namespace traind
