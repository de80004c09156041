#include "engine/backends/cpu/threads.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <numeric>
#include <optional>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace traind::cpu {
namespace {

class FlushDenormals {
#ifdef __x86_64__
 public:
  FlushDenormals() { _mm_setcsr(saved_ | kFlushToZero | kDenormalsAreZero); }
  ~FlushDenormals() { _mm_setcsr(saved_); }

 private:
  static constexpr unsigned kFlushToZero = 0x8000;
  static constexpr unsigned kDenormalsAreZero = 0x40;
  unsigned saved_ = _mm_getcsr();
#endif
};

// The tasks that one thread has left. It takes them from the front, and threads that have run out take the back half.
class alignas(64) Backlog {
 public:
  void assign(Range tasks) { bounds_ = {static_cast<int32_t>(tasks.begin), static_cast<int32_t>(tasks.end)}; }

  std::optional<int64_t> take_first() {
    for (Bounds seen = bounds_; seen.begin < seen.end;) {
      if (bounds_.compare_exchange_weak(seen, {seen.begin + 1, seen.end})) return seen.begin;
    }
    return std::nullopt;
  }

  bool take_half_of(Backlog& other) {
    for (Bounds seen = other.bounds_; seen.begin < seen.end;) {
      const int32_t middle = std::midpoint(seen.begin, seen.end);
      if (other.bounds_.compare_exchange_weak(seen, {seen.begin, middle})) {
        assign({middle, seen.end});
        return true;
      }
    }
    return false;
  }

 private:
  struct alignas(8) Bounds {
    int32_t begin;
    int32_t end;
  };

  std::atomic<Bounds> bounds_;
};

}  // namespace

int thread_count() {
  static const int count = omp_get_max_threads();
  return count;
}

int64_t tasks_for(int64_t work, int64_t least, int64_t ample) {
  constexpr int64_t kMostForThread = 12;
  if (thread_count() == 1 || work < 2 * least) return 1;
  return std::clamp<int64_t>(work / ample / thread_count(), 1, kMostForThread) * thread_count();
}

void detail::run_tasks(int64_t count, bool parallel, TaskFunction function, const void* body) {
  if (!parallel || count == 1 || thread_count() == 1) {
    [[maybe_unused]] const FlushDenormals flush;
    for (int64_t task = 0; task < count; ++task) function(body, task, 0);
    return;
  }
  const int threads = thread_count();
  thread_local std::vector<Backlog> of_this_caller(threads);
  Backlog* const backlogs = of_this_caller.data();
  for (int thread = 0; thread < threads; ++thread) backlogs[thread].assign(part_of(count, threads, thread));
#pragma omp parallel num_threads(threads)
  {
    [[maybe_unused]] const FlushDenormals flush;
    const int thread = omp_get_thread_num();
    Backlog& own = backlogs[thread];
    for (int distance = 1; distance < threads;) {
      while (const std::optional<int64_t> task = own.take_first()) function(body, *task, thread);
      if (!own.take_half_of(backlogs[(thread + distance) % threads])) ++distance;
    }
  }
}

}  // namespace traind::cpu
