#include "server/launcher/watchdog.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace traind {
namespace {

constexpr int kTimeoutsPerStall = 30;
constexpr int kLongestBatchesPerStall = 20;
// An idle worker's heartbeats and reports take less than this share of a core.
constexpr double kLeastBusyShare = 0.05;

}  // namespace

bool Watchdog::hear(const internal::WorkerMessage& message) {
  silence_ = {};
  bool has_new_batch = !message.progress().steps().empty();
  if (message.has_heartbeat()) {
    cpu_seconds_ = message.heartbeat().cpu_seconds();
    has_new_batch = std::exchange(batches_, message.heartbeat().batches()) < message.heartbeat().batches();
  }
  if (has_new_batch) note_batch();
  if (!has_new_batch && message.progress().waiting_reason().empty() && !message.heartbeat().awaits_store())
    return false;
  excuse();
  return true;
}

void Watchdog::excuse() {
  since_batch_ = {};
  start_again();
}

void Watchdog::note_batch() {
  has_begun_ = true;
  longest_batch_ = std::max(longest_batch_, since_batch_);
}

void Watchdog::start_again() {
  stall_ = {};
  cpu_seconds_before_ = cpu_seconds_;
}

std::optional<std::string> Watchdog::pass(Seconds time) {
  silence_ += time;
  stall_ += time;
  since_batch_ += time;
  if (silence_ > timeout_) return fmt::format("hung (it sent nothing for {:g} s)", timeout_.count());
  if (stall_ <= std::max(kTimeoutsPerStall * timeout_, kLongestBatchesPerStall * longest_batch_)) return std::nullopt;
  const bool is_busy = cpu_seconds_ - cpu_seconds_before_ >= kLeastBusyShare * stall_.count();
  if (has_begun_ || !is_busy) return fmt::format("hung (it finished no batch in {:.0f} s)", since_batch_.count());
  start_again();
  return std::nullopt;
}

}  // namespace traind
