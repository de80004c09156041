#include "engine/runtime/exchange.h"

#include <condition_variable>
#include <mutex>
#include <thread>

#include "engine/ops/collective.h"

namespace traind {
namespace {

class Collective final : public Kernel {
 public:
  Collective(const Launch& launch, const std::unique_ptr<Exchange>& exchange)
      : op_(*launch.op), count_(launch.outputs[0].layout.shape.count()), exchange_(exchange) {}

  void run(const Addresses& addresses) override {
    if (exchange_) exchange_->run(op_, {addresses.output(0), count_});
  }

 private:
  const OpDef& op_;
  size_t count_;
  const std::unique_ptr<Exchange>& exchange_;
};

class HostExchange final : public Exchange {
 public:
  explicit HostExchange(Ranks& ranks) : ranks_(ranks) {}

 private:
  void begin(int turn, std::span<float> bucket) override {
    const std::scoped_lock lock(mutex_);
    waiting_[turn] = bucket;
    changed_.notify_all();
  }

  void finish(int turn, std::span<float> /*bucket*/) override {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return waiting_[turn].empty() || error_; });
    if (error_) std::rethrow_exception(error_);
  }

  void work(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    for (int turn = 0; !error_ && changed_.wait(lock, stop, [&] { return !waiting_[turn].empty(); });
         turn = (turn + 1) % kSumsInFlight) {
      lock.unlock();
      std::exception_ptr error;
      try {
        ranks_.sum(waiting_[turn]);
      } catch (...) {
        error = std::current_exception();
      }
      lock.lock();
      error_ = error;
      waiting_[turn] = {};
      changed_.notify_all();
    }
  }

  Ranks& ranks_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::array<std::span<float>, kSumsInFlight> waiting_;  // By turn: the bucket, until it has been all-reduced.
  std::exception_ptr error_;
  std::jthread thread_{[this](const std::stop_token& stop) { work(stop); }};
};

}  // namespace

void Exchange::run(const OpDef& op, std::span<float> bucket) {
  if (&op == &kBeginSum) {
    begin(static_cast<int>(begun_++ % kSumsInFlight), bucket);
  } else {
    finish(static_cast<int>(finished_++ % kSumsInFlight), bucket);
  }
}

std::unique_ptr<Kernel> make_collective(const Launch& launch, const std::unique_ptr<Exchange>& exchange) {
  return std::make_unique<Collective>(launch, exchange);
}

std::unique_ptr<Exchange> make_host_exchange(Ranks& ranks) { return std::make_unique<HostExchange>(ranks); }

}  // namespace traind
