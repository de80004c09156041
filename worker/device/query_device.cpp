#include "worker/device/query_device.h"

#include <malloc.h>

#include "worker/link/log.h"

namespace traind {

QueryDevice::QueryDevice(const internal::Query& query, Reporter& reporter)
    : reporter_(reporter), device_(query, reporter) {}

void QueryDevice::enter(const v1::PhasePlan& plan, const StateTable& table, const Load& load) {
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

v1::JobSpec spec_on_device(const internal::Query& query) {
  v1::JobSpec spec = query.spec();
  const v1::Device& device = query.device();
  if (!device.has_gpu() || (spec.precision() == "bf16" && !device.gpu().has_bf16())) spec.set_precision("fp32");
  return spec;
}

}  // namespace traind
