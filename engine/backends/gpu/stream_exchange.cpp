#include "engine/backends/gpu/stream_exchange.h"

#include "engine/ops/collective.h"

namespace traind::gpu {
namespace {

// All-reduces through pinned host memory, and blocks the host meanwhile.
class HostRelay final : public Communicator {
 public:
  HostRelay(Driver& driver, Ranks& ranks) : driver_(driver), ranks_(ranks) {}

  void sum(std::span<float> values) override {
    const std::span<std::byte> all = std::as_writable_bytes(values);
    for (int64_t begin = 0; begin < std::ssize(all); begin += kRelayBytes) {
      const int64_t bytes = std::min(kRelayBytes, std::ssize(all) - begin);
      driver_.copy(Stream::kExchange, &all[begin], pinned_.get(), bytes);
      arrived_->record(Stream::kExchange);
      arrived_->wait();
      ranks_.sum({reinterpret_cast<float*>(pinned_.get()), bytes / sizeof(float)});
      driver_.copy(Stream::kExchange, pinned_.get(), &all[begin], bytes);
    }
  }

  void check() override {}

 private:
  Driver& driver_;
  Ranks& ranks_;
  DeviceMemory pinned_ = driver_.allocate_pinned(kRelayBytes);
  std::unique_ptr<Event> arrived_ = driver_.make_event();
};

class StreamExchange final : public Exchange {
 public:
  StreamExchange(Driver& driver, Ranks& ranks, const Report& warn) {
    try {
      communicator_ = driver.connect(ranks);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kUnimplemented) throw;
      warn(fmt::format("gradients are all-reduced through host memory, which is slow: {}", error.what()));
      communicator_ = std::make_unique<HostRelay>(driver, ranks);
      blocks_host_ = true;
    }
    for (auto& [filled, summed] : turns_) {
      filled = driver.make_event();
      summed = driver.make_event();
    }
  }

  void check() override { communicator_->check(); }

 private:
  void begin(int turn, std::span<float> bucket) override {
    turns_[turn].filled->record(Stream::kCompute);
    if (!blocks_host_) sum(turn, bucket);
  }

  // An all-reduce that blocks the host is deferred to here, when the device has work queued to overlap it.
  void finish(int turn, std::span<float> bucket) override {
    if (blocks_host_) sum(turn, bucket);
    turns_[turn].summed->hold(Stream::kCompute);
  }

  void sum(int turn, std::span<float> bucket) {
    turns_[turn].filled->hold(Stream::kExchange);
    communicator_->sum(bucket);
    turns_[turn].summed->record(Stream::kExchange);
  }

  struct Turn {
    std::unique_ptr<Event> filled;
    std::unique_ptr<Event> summed;
  };

  std::unique_ptr<Communicator> communicator_;
  bool blocks_host_ = false;
  std::array<Turn, kSumsInFlight> turns_;
};

}  // namespace

std::unique_ptr<Exchange> make_stream_exchange(Driver& driver, Ranks& ranks, const Report& warn) {
  return std::make_unique<StreamExchange>(driver, ranks, warn);
}

}  // namespace traind::gpu
