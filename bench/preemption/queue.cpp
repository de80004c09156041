// Times what the scheduler does under its lock when the queue is full: 10,000 jobs of 50 owners, for 8 GPUs.

#include "server/scheduler/queue.h"

#include <fmt/core.h>

#include <chrono>
#include <deque>

int main() {
  using namespace traind;
  constexpr int kJobs = 10'000;
  std::vector<v1::Device> devices(8);
  for (size_t index = 0; index < devices.size(); ++index) {
    devices[index].set_name(fmt::format("cuda:{}", index));
    devices[index].set_capacity_bytes(80);
  }
  Queue queue(devices, 4);
  std::deque<std::string> running;
  int64_t sequence = 0;
  const auto dispatch = [&] {
    while (const auto placement = queue.place_next()) running.push_back(placement->id);
  };
  const auto submit = [&](int32_t priority, int64_t bytes, int ranks) {
    const std::string id = std::to_string(++sequence);
    const std::string owner = std::to_string(sequence % 50);
    queue.push(
        {.id = id, .priority = priority, .sequence = sequence, .bytes = bytes, .devices = ranks, .owner = owner});
    dispatch();
    queue.reason(id);
  };
  const auto report = [](const char* what, int count, const auto& action) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < count; ++i) action();
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    fmt::print("{:<40}{:8.3f} ms\n", what, time.count() / count);
  };

  while (sequence < kJobs - 200) submit(0, 10 + sequence % 11, 1);
  report("a submission, with its position", 200, [&] { submit(0, 10 + sequence % 11, 1); });
  report("a job's end, and the next one's start", 200, [&] {
    queue.remove(running.front());
    running.pop_front();
    dispatch();
  });
  report("choosing victims on all 8 devices", 1, [&] { submit(1, 45, 8); });
  fmt::print("{} of {} running jobs were preempted\n", queue.take_preemptions().size(), running.size());
}
