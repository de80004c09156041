#include "base/cores.h"

#include <sched.h>

#include <algorithm>
#include <system_error>

#include "base/cgroup.h"
#include "base/environment.h"
#include "base/error.h"
#include "base/text.h"

namespace traind {

std::vector<int> allowed_cores() {
  cpu_set_t set;
  if (::sched_getaffinity(0, sizeof set, &set) != 0) {
    fail(ErrorCode::kInternal, "cannot list the cores: {}", std::generic_category().message(errno));
  }
  std::vector<int> cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &set)) cores.push_back(core);
  }
  return cores;
}

int usable_cores() {
  const int64_t share = parse_count(environment_variable(kCoresVariable)).value_or(0);
  if (share > 0) return static_cast<int>(std::min<int64_t>(share, CPU_SETSIZE));
  const auto allowed = static_cast<int>(allowed_cores().size());
  return std::min(allowed, cgroup_cores().value_or(allowed));
}

}  // namespace traind
