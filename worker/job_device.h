#pragma once

#include <optional>

#include "engine/runtime/allocator.h"
#include "traind/v1/job.pb.h"
#include "worker/device.h"

namespace traind {

// The part of a GPU plan's reserve that is for the context, which exists before anything can be measured.
constexpr int64_t kGpuContextBytes = 640 << 20;
// The part that is for NCCL's buffers and kernels, in a job of several ranks.
constexpr int64_t kGpuExchangeBytes = 768 << 20;

// A task's device. On a GPU, which other programs use too, it waits for memory and holds the job to its plan.
class JobDevice {
 public:
  // Told why the job waits, several times a second. Returns false to give up.
  using Waiting = std::function<bool(const std::string& reason)>;

  // Opens nothing yet. The workers of one GPU share `lock_file`.
  JobDevice(v1::Device device, std::string lock_file, gpu::BackendOptions options)
      : device_(std::move(device)), lock_file_(std::move(lock_file)), options_(std::move(options)) {}

  // Calls `load`, which takes the phase's memory and loads its programs, once the device has room for that. If another
  // program is quicker, `load` is called again later. False if `waiting` gave up.
  // Throws kUnavailable if a GPU has lost more than the plan's reserve.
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
  void open();
  // Both return what is in the way, if anything is.
  std::optional<std::string> try_to_enter(const v1::PhasePlan& phase, const std::function<void()>& load);
  std::optional<std::string> shortage(const v1::PhasePlan& phase) const;
  // What the GPU has free, and this job's tensors. It falls when the context, a library or another program takes more.
  int64_t usable_bytes() const;

  const v1::Device device_;
  const std::string lock_file_;
  gpu::BackendOptions options_;
  OpenedDevice opened_;
  std::optional<Allocator> allocator_;
  // What the GPU has lost to this job beside its tensors.
  int64_t overhead_bytes_ = 0;
};

}  // namespace traind
