#pragma once

#include <cstdint>

namespace traind::cpu {

// The cores that the process may use.
int thread_count();

// Returns how many tasks to split `work` into: 1 if two threads would not get `least` each, else a multiple of the
// thread count. Cores are shared with the loader and other programs, so they differ in speed and idle threads steal
// tasks. Several tasks a thread, each of at least `ample` work, keep the wait for the last one short.
int64_t tasks_for(int64_t work, int64_t least, int64_t ample);

struct Range {
  int64_t begin;
  int64_t end;
};

// Part `index` of [0, count), cut into `parts` near-equal ones.
inline Range part_of(int64_t count, int64_t parts, int64_t index) {
  return {count * index / parts, count * (index + 1) / parts};
}

namespace detail {
using TaskFunction = void (*)(const void* body, int64_t task, int thread);
void run_tasks(int64_t count, bool parallel, TaskFunction function, const void* body);
}  // namespace detail

// Calls body(task, thread) for each task, on all threads unless `parallel` is false. Which thread runs a task must not
// affect its result. Denormal numbers count as zero meanwhile: momenta decay into them, and they are many times slower.
template <typename Body>
void for_each_task(int64_t count, const Body& body, bool parallel = true) {
  const auto call = [](const void* erased, int64_t task, int thread) {
    (*static_cast<const Body*>(erased))(task, thread);
  };
  detail::run_tasks(count, parallel, call, &body);
}

}  // namespace traind::cpu
