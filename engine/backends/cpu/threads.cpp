#include "engine/backends/cpu/threads.h"

#include <omp.h>

#include <numeric>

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

}  // namespace

int thread_count() {
  static const int count = omp_get_max_threads();
  return count;
}

int64_t parts_for_balance(int64_t tasks) {
  constexpr int64_t kManyPerThread = 8;  // Beyond this, one task more on some threads costs little.
  return tasks >= kManyPerThread * thread_count() ? 1 : thread_count() / std::gcd(tasks, thread_count());
}

void detail::run_tasks(int64_t count, bool parallel, TaskFunction function, const void* body) {
  const auto run_share = [&](int threads, int thread) {
    [[maybe_unused]] const FlushDenormals flush;
    const auto [begin, end] = part_of(count, threads, thread);
    for (int64_t task = begin; task < end; ++task) function(body, task, thread);
  };
  if (!parallel || count == 1 || thread_count() == 1) return run_share(1, 0);
#pragma omp parallel num_threads(thread_count())
  run_share(omp_get_num_threads(), omp_get_thread_num());
}

}  // namespace traind::cpu
