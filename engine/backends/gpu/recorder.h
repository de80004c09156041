#pragma once

#include "engine/backends/gpu/backend.h"
#include "engine/backends/gpu/transfers.h"

namespace traind::gpu {

// Puts work on the compute stream.
using Work = std::function<void()>;

// Turns work into captured graphs, until one fails. From then on, after a warning, work stays plain launches, which
// give the same bits. It must outlive what it records.
class Recorder {
 public:
  Recorder(Driver& driver, Transfers& transfers, bool captures, Report warn)
      : driver_(driver), transfers_(transfers), captures_(captures), warn_(std::move(warn)) {}

  Work record(Work work);

  // Like record(), but a failed capture throws and leaves graphs enabled. Use it where the work is the likelier fault.
  Work record_or_throw(Work work);

 private:
  void give_up(const Error& error);

  Driver& driver_;
  Transfers& transfers_;
  bool captures_;
  Report warn_;
};

}  // namespace traind::gpu
