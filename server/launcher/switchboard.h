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

// The streams to the ranks of one launch. Most launches have one rank. Thread-safe, and no call waits for a rank.
class Switchboard {
 public:
  // Each rank's events are its messages, and end with its outcome or else with an event that has no message.
  struct Event {
    int rank = 0;
    std::optional<internal::WorkerMessage> message;
  };

  // The call of one rank. Reading and writing block, and return false once it has ended.
  struct Call {
    std::function<bool(internal::WorkerMessage&)> read;
    std::function<bool(const internal::DaemonMessage&)> write;
    std::function<void()> cancel;
    std::string address;  // The rank's, as the daemon sees it.
  };

  // One for each rank.
  explicit Switchboard(std::vector<internal::DaemonMessage> tasks);

  int ranks() const { return static_cast<int>(lines_.size()); }

  // Sends the task and the orders, and takes messages until the outcome. It then holds the call until close(), so that
  // no rank leaves while another may be talking to it. False if this rank is not awaited.
  bool serve(int rank, const internal::Hello& hello, const Call& call);

  // To all ranks, after their tasks.
  void send(const internal::DaemonMessage& order);
  // Ends every call, and admits no more.
  void close();
  void mark_exited(int rank);

  std::optional<Event> receive(std::chrono::milliseconds timeout);
  int attached_count() const;

 private:
  struct Line {
    internal::DaemonMessage task;
    bool is_awaited = true;
    const Call* call = nullptr;  // Until its outcome.
  };

  void write_orders(int rank, const Call& call, const std::stop_token& stop);
  // Needs the mutex.
  void give_up_on(int rank);

  mutable std::mutex mutex_;
  std::condition_variable heard_;
  std::condition_variable taken_;
  std::condition_variable_any ordered_;
  std::vector<Line> lines_;
  std::deque<Event> events_;
  // All that were ever sent. Their addresses are stable.
  std::deque<internal::DaemonMessage> orders_;
  int attached_count_ = 0;
  bool is_closed_ = false;
};

// Whether it is the last message of a task.
bool is_outcome(const internal::WorkerMessage& message);

// The server of the workers' protocol. It puts each worker through to the switchboard that its ticket is for.
class Reception {
 public:
  // It has no port, unless it is given an address.
  explicit Reception(const std::optional<Address>& address = std::nullopt);
  ~Reception();

  int port() const { return port_; }

  // Returns a new secret, which holds for as long as `board` lives. A rank's ticket is "SECRET.RANK", and works once.
  std::string expect(const std::shared_ptr<Switchboard>& board);

  // Serves whoever has the other end of a socket pair.
  void serve(const File& socket);

 private:
  class Service;

  std::unique_ptr<Service> service_;
  int port_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace traind
