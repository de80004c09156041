#include "bench/peak.h"

#include <algorithm>
#include <chrono>

#include "engine/backends/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bench/peak.cpp"
#include <hwy/foreach_target.h>  // Must come before the other headers of Highway.

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace traind::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Returns how many operations it did.
double spin() {
  constexpr hn::ScalableTag<float> kTag;
  constexpr int kChains = 12;  // Enough to hide the latency of two units.
  constexpr int kRounds = 2'000'000;
  volatile float opaque = 0.5F;
  const auto half = hn::Set(kTag, opaque);
  hn::Vec<hn::ScalableTag<float>> sums[kChains];
  for (auto& sum : sums) sum = hn::Set(kTag, opaque);
  for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
    for (auto& sum : sums) sum = hn::MulAdd(sum, half, half);
  }
  for (const auto& sum : sums) opaque = hn::GetLane(hn::SumOfLanes(kTag, sum));
  return 2.0 * kRounds * kChains * hn::MaxLanes(kTag);
}

}  // namespace traind::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace traind::cpu {

HWY_EXPORT(spin);

double measure_peak() {
  const auto best_spin = [] { return HWY_DYNAMIC_DISPATCH(spin)(); };
  const double operations = best_spin() * thread_count();
  double peak = 0;
  for (int trial = 0; trial < 8; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    for_each_task(thread_count(), [&](int64_t /*task*/, int /*thread*/) { best_spin(); });
    peak = std::max(peak, operations / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return peak;
}

}  // namespace traind::cpu
#endif
