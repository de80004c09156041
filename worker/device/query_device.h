#pragma once

#include "engine/runtime/state.h"
#include "worker/device/job_device.h"
#include "worker/link/reporter.h"

namespace traind {

// A query's device, with its state and its arena. It must outlive the executors that are made on them.
class QueryDevice {
 public:
  using Load = std::function<void(State&, Arena&)>;

  QueryDevice(const internal::Query& query, Reporter& reporter);

  // Waits until the daemon has reserved `plan` and the device has room, then takes the memory and calls `load`.
  void enter(const v1::PhasePlan& plan, const StateTable& table, const Load& load);

 private:
  Reporter& reporter_;
  JobDevice device_;
  std::optional<State> state_;
  std::optional<Arena> arena_;
};

// The job's spec, with a precision that the query's device has.
v1::JobSpec spec_on_device(const internal::Query& query);

}  // namespace traind
