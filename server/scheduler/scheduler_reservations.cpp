// The memory that the scheduler lends to queries and planning workers.

#include "base/error.h"
#include "server/scheduler/scheduler.h"

namespace traind {

using namespace std::chrono_literals;

Scheduler::Reserved Scheduler::reserve(const Queue::Reservation& reservation,
                                       const std::function<void()>& check_wanted) {
  const auto deadline = std::chrono::steady_clock::now() + options_.reservation_timeout;
  std::unique_lock lock(mutex_);
  while (const std::optional<std::string> obstacle = queue_.try_reserve(reservation)) {
    if (!queue_.has_reservations() && std::chrono::steady_clock::now() > deadline) {
      fail(ErrorCode::kResourceExhausted, "{}; pause a job, or try again later", *obstacle);
    }
    changed_.wait_for(lock, 200ms);
    check_wanted();
  }
  lock.unlock();
  return as_reserved(reservation);
}

Scheduler::Reserved Scheduler::reserve_for_planning(const std::string& device, int64_t bytes) {
  std::unique_lock lock(mutex_);
  const std::optional<Queue::Reservation> reservation = queue_.reserve_for_planning(device, bytes);
  lock.unlock();
  return reservation ? as_reserved(*reservation) : nullptr;
}

int64_t Scheduler::most_for_planning(const std::string& device) const {
  const std::lock_guard lock(mutex_);
  return queue_.most_for_planning(device);
}

Scheduler::Reserved Scheduler::as_reserved(const Queue::Reservation& reservation) {
  return {new Queue::Reservation(reservation), [this](const Queue::Reservation* returned) {
            const std::unique_ptr<const Queue::Reservation> owned(returned);
            const std::lock_guard returning(mutex_);
            queue_.release(*owned);
            dispatch();
          }};
}

}  // namespace traind
