#pragma once

#include "server/launcher/launcher.h"

namespace traind {

// Runs a worker whose task has one reply, and returns that. A worker's failure is thrown as it is. If it dies, the
// error calls it "the worker that" `purpose`. `check_wanted` is called several times a second, and ends it by throwing.
internal::WorkerMessage run_errand(Launcher& launcher, internal::DaemonMessage task, const v1::Device& device,
                                   std::string_view purpose, const std::function<void()>& check_wanted);

}  // namespace traind
