#pragma once

#include "engine/backends/gpu/backend.h"
#include "engine/backends/gpu/own_kernels.h"
#include "engine/backends/gpu/transfers.h"

namespace traind::gpu {

// Puts work on the compute stream.
using Work = std::function<void()>;

// Turns work into captured graphs, until one fails or their trial does. From then on, after a warning, work stays plain
// launches, which give the same bits. It must outlive what it records.
class Recorder {
 public:
  Recorder(Driver& driver, OwnKernels& kernels, Transfers& transfers, bool captures, Report warn)
      : driver_(driver), kernels_(kernels), transfers_(transfers), captures_(captures), warn_(std::move(warn)) {}

  Work record(Work work);

  // Like record(), but a failed capture throws and leaves graphs enabled. Use it where the work is the likelier fault.
  Work record_or_throw(Work work);

 private:
  void hold_trial();
  void give_up(const Error& error);

  Driver& driver_;
  OwnKernels& kernels_;
  Transfers& transfers_;
  bool captures_;
  bool awaits_trial_ = driver_.graphs_need_trial();
  Report warn_;
};

}  // namespace traind::gpu
