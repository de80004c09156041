#pragma once

#include "engine/backends/gpu/recorder.h"
#include "engine/runtime/exchange.h"

namespace traind::gpu {

// Surrounds the kernels with the copies of the inputs and outputs, so that the device never waits for the host:
//
//   host     write() fills the pinned staging                                       read() empties the staging
//   copy               staging -> slots, during the run before
//   compute                                    slots -> inputs, kernels, outputs -> staging
//
// write_pinned() leaves out the staging: the copy stream reads the caller's memory.
//
// Collectives are not captured: they split the kernels into several graphs, and run on `exchange` if it is set by then.
// `last_user` is shared by all of a device's programs, and must be cleared after any other use of their arena.
std::unique_ptr<LoadedProgram> make_queued_program(Driver& driver, const ProgramPlan& plan, Binding binding,
                                                   std::vector<std::shared_ptr<Kernel>> kernels, Recorder& recorder,
                                                   const LoadedProgram*& last_user,
                                                   const std::unique_ptr<Exchange>& exchange);

}  // namespace traind::gpu
