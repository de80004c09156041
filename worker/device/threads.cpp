#include "worker/device/threads.h"

#include <omp.h>

#include <algorithm>

#include "base/cores.h"
#include "engine/backends/cpu/threads.h"

namespace traind {

int limit_threads() {
  const int cores = usable_cores();
  omp_set_num_threads(std::min(omp_get_max_threads(), cores));
  cpu::thread_count();  // It keeps the count of the first thread that asks.
  return cores;
}

}  // namespace traind
