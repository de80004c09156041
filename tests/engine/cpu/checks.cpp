#include "tests/engine/cpu/checks.h"

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include "engine/backends/cpu/backend.h"
#include "engine/backends/reference/backend.h"

namespace traind::cpu {

using namespace conformance;

void on_each_instruction_set(const std::function<void()>& test) {
  const int64_t supported = hwy::SupportedTargets();
  for (const int64_t target : {HWY_AVX3, HWY_AVX2, HWY_SSE4, HWY_NEON}) {
    if ((supported & target) == 0) continue;
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    test();
  }
  hwy::SetSupportedTargetsForTest(0);
}

void expect_matches_reference(const Case& subject) {
  SCOPED_TRACE(subject.name);
  const Trial trial(subject);
  const Results expected = trial.run(*make_reference_backend());
  on_each_instruction_set([&] {
    const auto backend = make_cpu_backend();
    const Results guarded = trial.run(*backend, {.reuse_buffers = false, .guard_bytes = 256});
    EXPECT_NO_THROW(compare(guarded, expected, kFp32Tolerance));
    EXPECT_NO_THROW(compare(trial.run(*backend), guarded, 0));
  });
}

}  // namespace traind::cpu
