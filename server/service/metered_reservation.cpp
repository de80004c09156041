#include "server/service/metered_reservation.h"

#include <optional>
#include <thread>

#include "base/cache_ledger.h"
#include "base/error.h"
#include "base/text.h"

namespace traind {
namespace {

using namespace std::chrono_literals;

// About what a process can allocate between two calls of cover().
constexpr int64_t kHeadroomBytes = 32 << 20;
constexpr auto kRetryInterval = 100ms;
// A signal takes a moment to reach all threads.
constexpr auto kTimeToStop = 20ms;

}  // namespace

bool MeteredReservation::reserve_up_to(int64_t total) {
  if (total <= bytes_) return true;
  Scheduler::Reserved more = scheduler_.reserve_for_planning(device_, total - bytes_);
  if (!more) return false;
  reservations_.push_back(std::move(more));
  bytes_ = total;
  return true;
}

// Running jobs need the cache's lock, also to end and so to make room. So the worker must not be stopped with it.
void MeteredReservation::stop(Worker& worker) const {
  std::optional<CacheLedger> lock;
  try {
    if (!cache_.root.empty()) lock.emplace(cache_);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): then the worker cannot have it either.
  }
  worker.set_stopped(true);
  std::this_thread::sleep_for(kTimeToStop);
}

void MeteredReservation::cover(Worker& worker) {
  const int64_t resident = worker.resident_bytes();
  if (resident + kHeadroomBytes / 2 <= bytes_ || reserve_up_to(resident + kHeadroomBytes) || reserve_up_to(resident))
    return;
  if (const int64_t most = scheduler_.most_for_planning(device_); resident > most) {
    fail(ErrorCode::kFailedPrecondition,
         "planning takes more than the {} that there is for it; use a smaller model or less data", format_bytes(most));
  }
  stop(worker);
  const auto deadline = std::chrono::steady_clock::now() + scheduler_.reservation_timeout();
  while (!reserve_up_to(resident)) {
    if (std::chrono::steady_clock::now() > deadline) {
      fail(ErrorCode::kResourceExhausted,
           "there is no room to plan: it takes {} or more, which running jobs do not leave; pause one, or try again "
           "later",
           format_bytes(resident));
    }
    std::this_thread::sleep_for(kRetryInterval);
    check_wanted_();
  }
  worker.set_stopped(false);
}

void MeteredReservation::release() {
  reservations_.clear();
  bytes_ = 0;
}

}  // namespace traind
