#include "server/launcher/router.h"

#include <fcntl.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>

#include <thread>

#include "base/error.h"
#include "base/text.h"
#include "proto/flow_control.h"
#include "server/strings.h"
#include "traind/internal/worker.grpc.pb.h"

namespace traind {
namespace {

using internal::DaemonMessage;
using internal::WorkerMessage;

constexpr size_t kMostEvents = 4;

// gRPC names a peer "ipv4:10.0.0.1:5000", "ipv6:%5B::1%5D:5000" or, on a socket pair, "fd:7".
std::string address_of(const std::string& peer) {
  if (!peer.starts_with("ipv")) return "127.0.0.1";
  const size_t bracket = peer.starts_with("ipv4") ? 0 : peer[5] == '[' ? 1 : 3;
  const size_t begin = 5 + bracket;
  return peer.substr(begin, peer.rfind(':') - bracket - begin);
}

}  // namespace

bool is_outcome(const WorkerMessage& message) {
  return message.has_plan() || message.has_probe() || message.has_finished() || message.has_failure() ||
         message.has_evaluation() || message.has_profile();
}

Router::Router(std::vector<DaemonMessage> tasks) {
  for (DaemonMessage& task : tasks) lines_.push_back({std::move(task)});
}

bool Router::serve(int rank, const internal::Hello& hello, const Call& call) {
  std::unique_lock lock(mutex_);
  if (!std::exchange(lines_[rank].is_awaited, false)) return false;
  Line& line = lines_[rank];
  line.call = &call;
  ++attached_count_;
  if (line.task.train().has_membership()) line.task.mutable_train()->mutable_membership()->set_address(call.address);
  if (!hello.node().empty()) {
    events_.emplace_back(Event{rank, WorkerMessage()}).message->mutable_hello()->set_node(hello.node());
  }
  lock.unlock();

  const std::jthread writer([&](const std::stop_token& stop) { write_orders(rank, call, stop); });
  bool has_ended = false;
  for (WorkerMessage message; !has_ended;) {
    const bool is_read = call.read(message);
    has_ended = !is_read || is_outcome(message);
    std::unique_lock hearing(mutex_);
    heard_time_ = std::chrono::steady_clock::now();
    // Only predictions can come faster than the daemon deals with them.
    if (message.has_predictions()) taken_.wait(hearing, [&] { return events_.size() < kMostEvents || is_closed_; });
    if (has_ended) line.call = nullptr;
    events_.push_back({rank, is_read ? std::optional(std::move(message)) : std::nullopt});
    heard_.notify_all();
  }
  std::unique_lock holding(mutex_);
  ordered_.wait(holding, [&] { return is_closed_; });
  return true;
}

// A rank that has been stopped reads nothing, and holds up only this thread.
void Router::write_orders(int rank, const Call& call, const std::stop_token& stop) {
  bool is_open = call.write(lines_[rank].task);
  for (size_t next = 0; is_open; ++next) {
    std::unique_lock lock(mutex_);
    if (!ordered_.wait(lock, stop, [&] { return next < orders_.size(); })) return;
    const DaemonMessage& order = orders_[next];
    lock.unlock();
    is_open = call.write(order);
  }
}

void Router::send(const DaemonMessage& order) {
  const std::lock_guard lock(mutex_);
  orders_.push_back(order);
  ordered_.notify_all();
}

void Router::close() {
  const std::lock_guard lock(mutex_);
  if (std::exchange(is_closed_, true)) return;
  for (int rank = 0; rank < ranks(); ++rank) {
    give_up_on(rank);
    if (lines_[rank].call != nullptr) lines_[rank].call->cancel();
  }
  taken_.notify_all();
  ordered_.notify_all();
}

void Router::mark_exited(int rank) {
  const std::lock_guard lock(mutex_);
  give_up_on(rank);
}

void Router::give_up_on(int rank) {
  if (std::exchange(lines_[rank].is_awaited, false)) events_.push_back({rank});
  heard_.notify_all();
}

std::optional<Router::Event> Router::receive(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  if (!heard_.wait_for(lock, timeout, [&] { return !events_.empty(); })) return std::nullopt;
  Event event = std::move(events_.front());
  events_.pop_front();
  taken_.notify_all();
  return event;
}

int Router::attached_count() const {
  const std::lock_guard lock(mutex_);
  return attached_count_;
}

std::chrono::steady_clock::duration Router::silence() const {
  const std::lock_guard lock(mutex_);
  return std::chrono::steady_clock::now() - heard_time_;
}

class WorkerServer::Service final : public internal::Supervisor::Service {
 public:
  std::string expect(const std::shared_ptr<Router>& router) {
    std::string secret = random_name(24);
    const std::lock_guard lock(mutex_);
    std::erase_if(expected_, [](const auto& entry) { return entry.second.expired(); });
    expected_[secret] = router;
    return secret;
  }

 private:
  grpc::Status Attach(grpc::ServerContext* context,
                      grpc::ServerReaderWriter<DaemonMessage, WorkerMessage>* stream) override {
    WorkerMessage first;
    stream->Read(&first);
    const std::string& ticket = first.hello().ticket();
    const size_t dot = ticket.find('.');
    const std::shared_ptr<Router> router = find(ticket.substr(0, dot));
    const std::optional<int64_t> rank = parse_count(std::string_view(ticket).substr(dot + 1));
    const Router::Call call{.read = [&](WorkerMessage& message) { return stream->Read(&message); },
                            .write = [&](const DaemonMessage& order) { return stream->Write(order); },
                            .cancel = [&] { context->TryCancel(); },
                            .address = address_of(context->peer())};
    if (router && rank && *rank < router->ranks() && router->serve(static_cast<int>(*rank), first.hello(), call)) {
      return grpc::Status::OK;
    }
    return {grpc::UNAUTHENTICATED, "no worker is expected with this ticket"};
  }

  std::shared_ptr<Router> find(const std::string& secret) {
    const std::lock_guard lock(mutex_);
    const auto entry = expected_.find(secret);
    return entry == expected_.end() ? nullptr : entry->second.lock();
  }

  std::mutex mutex_;
  // Hashed, so that the time of a search tells nothing of a secret's first letters.
  std::unordered_map<std::string, std::weak_ptr<Router>> expected_;
};

WorkerServer::WorkerServer(const std::optional<Address>& address) : service_(std::make_unique<Service>()) {
  grpc::ServerBuilder builder;
  builder.RegisterService(service_.get());
  for (const auto& [name, value] : kFixedWindow) builder.AddChannelArgument(name, value);
  if (address) {
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddListeningPort(address->text(), grpc::InsecureServerCredentials(), &port_);
  } else {
    builder.SetMaxReceiveMessageSize(-1);  // Only a child calls. One sample's outputs, or a profile, is one message.
  }
  server_ = builder.BuildAndStart();
  if (!server_) fail(ErrorCode::kUnavailable, "cannot listen for ranks on {}", address.value_or(Address()).text());
}

WorkerServer::~WorkerServer() { server_->Shutdown(std::chrono::system_clock::now()); }

std::string WorkerServer::expect(const std::shared_ptr<Router>& router) { return service_->expect(router); }

void WorkerServer::serve(const File& socket) {
  const int copy = ::fcntl(socket.descriptor(), F_DUPFD_CLOEXEC, 0);  // gRPC closes the descriptor that it is given.
  if (copy < 0) fail(ErrorCode::kInternal, "cannot connect a worker: {}", std::generic_category().message(errno));
  grpc::AddInsecureChannelFromFd(server_.get(), copy);
}

}  // namespace traind
