#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>

#include "base/address.h"
#include "base/file.h"
#include "traind/internal/worker.pb.h"

namespace grpc {
class Server;
}

namespace traind {

// Carries messages between the daemon and the ranks of one launch. Most launches have one rank. Thread-safe, and only
// serve() blocks on a rank.
class Router {
 public:
  // A message from a rank. A rank's last event is its outcome or, if it sent none, an event with no message.
  struct Event {
    int rank = 0;
    std::optional<internal::WorkerMessage> message;
  };

  // One rank's gRPC stream. `read` and `write` block, and return false once the stream has ended.
  struct Call {
    std::function<bool(internal::WorkerMessage&)> read;
    std::function<bool(const internal::DaemonMessage&)> write;
    std::function<void()> cancel;
    std::string address;  // The rank's IP address, as the daemon sees it.
  };

  // Takes one task for each rank.
  explicit Router(std::vector<internal::DaemonMessage> tasks);

  int ranks() const { return static_cast<int>(lines_.size()); }

  // Sends the rank its task and every message given to send(), and reads until its outcome. Then keeps the stream open
  // until close(), so that no rank exits while another may be talking to it. Returns false if the rank is not expected:
  // it has already attached or exited, or the router is closed.
  bool serve(int rank, const internal::Hello& hello, const Call& call);

  // Queues a message for all ranks. Each gets it after its task.
  void send(const internal::DaemonMessage& order);
  // Ends every call, and admits no more.
  void close();
  void mark_exited(int rank);

  std::optional<Event> receive(std::chrono::milliseconds timeout);
  int attached_count() const;
  // The time since any rank last sent anything.
  std::chrono::steady_clock::duration silence() const;

 private:
  struct Line {
    internal::DaemonMessage task;
    bool is_awaited = true;
    const Call* call = nullptr;  // Set from the rank's attachment until its outcome.
  };

  void write_orders(int rank, const Call& call, const std::stop_token& stop);
  // Stops expecting a rank that has not attached. The caller holds the mutex.
  void give_up_on(int rank);

  mutable std::mutex mutex_;
  std::condition_variable heard_;
  std::condition_variable taken_;
  std::condition_variable_any ordered_;
  std::vector<Line> lines_;
  std::deque<Event> events_;
  // Every message given to send(). A deque keeps their addresses stable.
  std::deque<internal::DaemonMessage> orders_;
  int attached_count_ = 0;
  std::chrono::steady_clock::time_point heard_time_ = std::chrono::steady_clock::now();
  bool is_closed_ = false;
};

// Whether the message is an outcome, which is the last message of a task.
bool is_outcome(const internal::WorkerMessage& message);

// The gRPC server that workers attach to. It hands each worker's stream to the Router that its ticket names.
class WorkerServer {
 public:
  // Listens on `address` if one is given. Otherwise workers can attach only through serve().
  explicit WorkerServer(const std::optional<Address>& address = std::nullopt);
  ~WorkerServer();

  int port() const { return port_; }

  // Returns a new secret, which is valid while `router` lives. A rank's ticket is "SECRET.RANK", and works once.
  std::string expect(const std::shared_ptr<Router>& router);

  // Serves whoever has the other end of a socket pair.
  void serve(const File& socket);

 private:
  class Service;

  std::unique_ptr<Service> service_;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace traind
