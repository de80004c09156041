#pragma once

#include <optional>

#include "engine/runtime/allocator.h"
#include "worker/device/device.h"
#include "worker/device/reserve.h"
#include "worker/link/reporter.h"

namespace traind {

// A task's device. On a GPU, which other programs use too, it waits for memory and holds the job to its plan.
class JobDevice {
 public:
  // Told why the job waits, several times a second. Returns false to give up.
  using Waiting = std::function<bool(const std::string& reason)>;

  // Both open nothing yet. The reporter must outlive the device.
  JobDevice(const internal::TrainTask& task, Reporter& reporter, const gpu::Choices& pinned);
  JobDevice(const internal::Query& query, Reporter& reporter);

  // Calls `load`, which takes the phase's memory and loads its programs, once the device has room for that. If another
  // program is quicker, `load` is called again later. False if `waiting` gave up.
  // In training, throws gpu::RestartNeeded if a GPU has lost more than the plan's reserve.
  bool enter_phase(const v1::PhasePlan& phase, const std::function<void()>& load, const Waiting& waiting);

  // Adds to the kernels that later programs are held to.
  void pin(const gpu::Choices& choices);

  // Connects the open device to those of the other ranks, and waits for them to do the same. `ranks` must outlive this.
  void join(Ranks& ranks);

  // These are valid from the first call of `load` on.
  Allocator& allocator() { return *allocator_; }
  // Null on a CPU.
  const gpu::GpuBackend* gpu() const { return opened_.gpu; }

 private:
  // The workers of one GPU share `lock_file`.
  JobDevice(const v1::Device& device, std::string lock_file, const std::string& cache, Reporter& reporter, int ranks);

  void open();
  // Both return what is in the way, if anything is.
  std::optional<std::string> try_to_enter(const v1::PhasePlan& phase, const std::function<void()>& load);
  std::optional<std::string> shortage(const v1::PhasePlan& phase) const;
  void check_reserve(const v1::PhasePlan& phase) const;
  // What the GPU has free, and this job's tensors. It falls when the context, a library or another program takes more.
  int64_t usable_bytes() const;

  const v1::Device device_;
  const std::string lock_file_;
  const int ranks_;  // That train together; 0 for a query.
  const KeptReserve kept_;
  gpu::BackendOptions options_;
  OpenedDevice opened_;
  std::optional<Allocator> allocator_;
  // What the GPU has lost to this job beside its tensors: for all but the exchange, and for that.
  int64_t overhead_bytes_ = 0;
  int64_t exchange_bytes_ = 0;
};

}  // namespace traind
