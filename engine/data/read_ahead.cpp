#include "engine/data/read_ahead.h"

#include <algorithm>
#include <exception>

#include "base/error.h"
#include "engine/data/epoch_order.h"
#include "engine/data/held_ranges.h"
#include "engine/data/source.h"

namespace traind {

struct ReadAhead::Fetch {
  StoredRange range;
  // The needs that have not been released.
  int64_t readers = 0;
  bool is_settled = false;
  // Its share of `held_bytes_`, from when it begins.
  int64_t held_bytes = 0;
  std::shared_ptr<const void> held;
  std::exception_ptr outage;
};

int64_t ReadAhead::Size::total_bytes() const {
  constexpr int64_t kRequestBytes = 448 << 10;
  constexpr int64_t kTurnBytes = 1 << 10;
  return bytes + requests * kRequestBytes + (lead + span) * kTurnBytes;
}

ReadAhead::ReadAhead(const Dataset& dataset, const Size& size, int64_t first_turn, ReadsOf reads_of)
    : dataset_(dataset),
      size_(size),
      reads_of_(std::move(reads_of)),
      wanted_(first_turn - 1),
      unseen_(first_turn),
      end_(first_turn) {
  try {
    for (int thread = 0; thread < size.requests; ++thread) threads_.emplace_back(&ReadAhead::work, this);
  } catch (...) {
    stop();
    for (std::thread& thread : threads_) thread.join();
    throw;
  }
}

ReadAhead::~ReadAhead() {
  stop();
  for (std::thread& thread : threads_) thread.join();
}

void ReadAhead::stop() {
  const std::scoped_lock lock(mutex_);
  stopping_ = true;
  has_work_.notify_all();
  has_arrived_.notify_all();
}

void ReadAhead::allow(int64_t end) {
  const std::scoped_lock lock(mutex_);
  if (end <= end_) return;
  end_ = end;
  look_ahead();
  has_arrived_.notify_all();
}

void ReadAhead::take(int64_t turn, const std::function<void()>& read) {
  std::unique_lock lock(mutex_);
  has_arrived_.wait(lock, [&] { return stopping_ || turn < end_; });
  wanted_ = std::max(wanted_, turn);
  look_ahead();
  std::vector<std::shared_ptr<Fetch>> awaited;
  for (auto [place, end] = fetches_.equal_range(turn); place != end; ++place) {
    if (!place->second->is_settled) awaited.push_back(place->second);
  }
  has_arrived_.wait(lock, [&] { return stopping_ || std::ranges::all_of(awaited, &Fetch::is_settled); });
  if (stopping_) return;
  lock.unlock();
  std::exception_ptr error;
  try {
    // An outage that was over before the reader came may have ended, so then the reader tries again.
    for (const std::shared_ptr<Fetch>& fetch : awaited) {
      if (fetch->outage) std::rethrow_exception(fetch->outage);
    }
    read();
  } catch (...) {
    error = std::current_exception();
  }
  lock.lock();
  release(turn);
  if (error) std::rethrow_exception(error);
}

void ReadAhead::release(int64_t turn) {
  for (auto [place, end] = fetches_.equal_range(turn); place != end; place = fetches_.erase(place)) {
    Fetch& fetch = *place->second;
    if (--fetch.readers > 0) continue;
    fetch.held.reset();
    held_bytes_ -= fetch.held_bytes;
  }
  if (can_settle_first()) has_work_.notify_one();
}

void ReadAhead::look_ahead() {
  const int64_t due = wanted_ + size_.lead;
  for (; unseen_ < std::min(end_, due + size_.span + 1); ++unseen_) {
    for (const auto [index, run] : reads_of_(unseen_)) {
      std::vector<Need>& needs = needs_[run];
      if (needs.empty()) runs_.push_back(run);
      needs.push_back({index, unseen_});
    }
  }
  for (; !runs_.empty() && needs_.at(runs_.front()).front().turn <= due; runs_.pop_front()) {
    cut_into_fetches(std::move(needs_.extract(runs_.front()).mapped()));
  }
  if (can_settle_first()) has_work_.notify_one();
}

void ReadAhead::cut_into_fetches(std::vector<Need> needs) {
  std::ranges::sort(needs, {}, &Need::index);
  for (auto need = needs.begin(); need != needs.end();) {
    StoredRange last = dataset_.range_of(need->index);
    const auto fetch = std::make_shared<Fetch>(Fetch{.range = last});
    int64_t first_turn = need->turn;
    for (int64_t index = need->index; need != needs.end(); index = need++->index) {
      if (need->index > index) {
        // What lies between samples that are not adjacent belongs to others, which fetch it themselves.
        const StoredRange next = dataset_.range_of(need->index);
        if (need->index > index + 1 || !are_neighbours(last, next)) break;
        last = next;
      }
      first_turn = std::min(first_turn, need->turn);
      fetches_.emplace(need->turn, fetch);
      ++fetch->readers;
    }
    fetch->range.bytes = last.offset + last.bytes - fetch->range.offset;
    waiting_.emplace(first_turn, fetch);
  }
}

// A fetch begins once it fits, and is given up if its reader comes before that.
bool ReadAhead::can_settle_first() const {
  if (waiting_.empty()) return false;
  const auto& [turn, fetch] = *waiting_.begin();
  return turn <= wanted_ || held_bytes_ + HeldRanges::bytes_to_hold(fetch->range.bytes) <= size_.bytes;
}

void ReadAhead::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    has_work_.wait(lock, [&] { return stopping_ || can_settle_first(); });
    if (stopping_) return;
    const std::shared_ptr<Fetch> fetch = std::move(waiting_.extract(waiting_.begin()).mapped());
    const auto [file, offset, bytes] = fetch->range;
    const int64_t cost = HeldRanges::bytes_to_hold(bytes);
    if (held_bytes_ + cost <= size_.bytes) held_bytes_ += fetch->held_bytes = cost;
    if (can_settle_first()) has_work_.notify_one();
    if (fetch->held_bytes > 0) {
      lock.unlock();
      try {
        fetch->held = dataset_.source()->prefetch(dataset_.path_of_file(file), offset, bytes);
      } catch (const Error& error) {
        // The reader meets any other failure again, and knows whether it is a sample to skip.
        if (error.code() == ErrorCode::kUnavailable) fetch->outage = std::current_exception();
      } catch (...) {
        fetch->outage = std::current_exception();
      }
      lock.lock();
    }
    fetch->is_settled = true;
    has_arrived_.notify_all();
  }
}

}  // namespace traind
