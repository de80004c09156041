#include "tests/stand_ins/streams.h"

#include <algorithm>

#include "tests/stand_ins/calls.h"

namespace traind::stand_ins {
namespace {

void advance(Clock& clock, const Clock& other) {
  for (const auto& [stream, count] : other) clock[stream] = std::max(clock[stream], count);
}

bool conflict(const Access& one, const Access& other) {
  const auto* first = static_cast<const std::byte*>(one.start);
  const auto* second = static_cast<const std::byte*>(other.start);
  return (one.writes || other.writes) && first < second + other.bytes && second < first + one.bytes;
}

}  // namespace

Clock Streams::push(int stream, Work work) {
  Queue& queue = queues_[stream];
  advance(queue.end, host_);
  find_races(stream, work);
  const Clock after = queue.end;
  const int64_t position = ++queue.end[stream];
  for (const Access& access : work.accesses) queue.uses.push_back({position, work.name, access});
  queue.waiting.push_back({std::move(work), after});
  return queue.end;
}

void Streams::hold(int stream, const Clock& point) { advance(queues_[stream].end, point); }

void Streams::find_races(int stream, const Work& work) {
  Clock& ordered = queues_[stream].end;
  for (const auto& [other, queue] : queues_) {
    const int64_t last_ordered = ordered[other];
    for (auto use = queue.uses.rbegin(); use != queue.uses.rend() && use->position > last_ordered; ++use) {
      const auto races = std::bind_front(conflict, use->access);
      if (!fault_.empty() || std::ranges::none_of(work.accesses, races)) continue;
      fault_ = fmt::format("it races with {} on another stream", use->name);
      report_misuse(work.name, fault_);
    }
  }
}

void Streams::run_until(const Clock& point) {
  for (const auto& [stream, count] : point) {
    for (Queue& queue = queues_[stream]; queue.done < count; ++queue.done) {
      run_until(queue.waiting.front().after);
      run(queue.waiting.front().work);
      queue.waiting.pop_front();
    }
  }
}

void Streams::run(const Work& work) {
  if (!fault_.empty()) return;
  try {
    work.run();
    now_ += work.seconds;
  } catch (const std::exception& error) {
    fault_ = error.what();
    const auto* failure = dynamic_cast<const Failure*>(&error);
    if (failure == nullptr || failure->cause == Cause::kMisuse) report_misuse(work.name, fault_);
  }
}

void Streams::wait(const Clock& point) {
  run_until(point);
  advance(host_, point);
  for (auto& [stream, queue] : queues_) {
    while (!queue.uses.empty() && queue.uses.front().position <= host_[stream]) queue.uses.pop_front();
  }
  check();
}

void Streams::wait_for_all() {
  Clock all;
  for (const auto& [stream, queue] : queues_) advance(all, queue.end);
  wait(all);
}

bool Streams::host_has_seen(const Clock& point) const {
  return std::ranges::all_of(point, [&](const auto& part) {
    const auto seen = host_.find(part.first);
    return part.second <= (seen == host_.end() ? 0 : seen->second);
  });
}

void Streams::check() const {
  if (!fault_.empty()) throw Failure(Cause::kLostContext, fault_);
}

}  // namespace traind::stand_ins
