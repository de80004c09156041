#include "worker/errands/errand_device.h"

#include <malloc.h>

#include "worker/log.h"

namespace traind {

ErrandDevice::ErrandDevice(const internal::Errand& errand, Reporter& reporter)
    : reporter_(reporter), device_(errand, reporter) {}

void ErrandDevice::enter(const v1::PhasePlan& plan, const StateTable& table, const Load& load) {
  internal::Need need;
  need.set_bytes(plan.peak_bytes());
  need.set_host_bytes(plan.host_bytes());
  ::malloc_trim(0);
  reporter_.reserve(need);
  const auto take_and_load = [&] {
    if (!state_) state_.emplace(device_.allocator(), table);
    arena_.emplace(device_.allocator()).reserve(plan.arena_bytes());
    load(*state_, *arena_);
  };
  device_.enter_phase(plan, take_and_load, [](const std::string& /*reason*/) { return true; });
}

v1::JobSpec spec_on_device(const internal::Errand& errand) {
  v1::JobSpec spec = errand.spec();
  const v1::Device& device = errand.device();
  if (!device.has_gpu() || (spec.precision() == "bf16" && !device.gpu().has_bf16())) spec.set_precision("fp32");
  return spec;
}

}  // namespace traind
