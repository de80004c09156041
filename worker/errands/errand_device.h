#pragma once

#include "engine/runtime/state.h"
#include "worker/job_device.h"
#include "worker/reporter.h"

namespace traind {

// An errand's device, with its state and its arena. It must outlive the executors that are made on them.
class ErrandDevice {
 public:
  using Load = std::function<void(State&, Arena&)>;

  ErrandDevice(const internal::Errand& errand, Reporter& reporter);

  // Waits until the daemon has reserved `plan` and the device has room, then takes the memory and calls `load`.
  void enter(const v1::PhasePlan& plan, const StateTable& table, const Load& load);

 private:
  Reporter& reporter_;
  JobDevice device_;
  std::optional<State> state_;
  std::optional<Arena> arena_;
};

// The job's spec, with a precision that the errand's device has.
v1::JobSpec spec_on_device(const internal::Errand& errand);

}  // namespace traind
