#include "worker/job_device.h"

#include <fcntl.h>
#include <sys/file.h>

#include <chrono>
#include <thread>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"

namespace traind {
namespace {

constexpr std::chrono::milliseconds kRetryInterval{250};

}  // namespace

bool JobDevice::enter_phase(const v1::PhasePlan& phase, const std::function<void()>& load, const Waiting& waiting) {
  if (!device_.has_gpu()) {
    open();
    load();
    return true;
  }
  while (const std::optional<std::string> obstacle = try_to_enter(phase, load)) {
    if (!waiting(*obstacle)) return false;
    std::this_thread::sleep_for(kRetryInterval);
  }
  return true;
}

void JobDevice::pin(const gpu::Choices& choices) {
  options_.pinned_choices.insert(choices.begin(), choices.end());
  if (opened_.gpu) opened_.gpu->pin(choices);
}

// It does not take the device's lock: two jobs that each held one of two GPUs' locks would wait for each other.
void JobDevice::join(Ranks& ranks) {
  if (opened_.gpu == nullptr) return opened_.backend->join(ranks);
  const int64_t before = usable_bytes();
  opened_.gpu->join(ranks);
  const int64_t taken = std::max<int64_t>(before - usable_bytes(), 0);
  overhead_bytes_ += std::min(taken, kGpuExchangeBytes);  // The rest may be another job's.
  options_.log(fmt::format("{}: connecting to the other ranks took {} of the {} reserved for that", device_.name(),
                           format_bytes(taken), format_bytes(kGpuExchangeBytes)));
}

void JobDevice::open() {
  if (allocator_) return;
  opened_ = open_device(device_.name(), options_);
  allocator_.emplace(*opened_.backend);
  if (opened_.gpu == nullptr) return;
  // A driver tells only the sum of this context and all other programs.
  overhead_bytes_ = std::min(device_.gpu().memory_bytes() - usable_bytes(), kGpuContextBytes);
}

std::optional<std::string> JobDevice::try_to_enter(const v1::PhasePlan& phase, const std::function<void()>& load) {
  const std::string& name = device_.name();
  const File turn = File::open(lock_file_, O_RDWR | O_CREAT);
  if (::flock(turn.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return fmt::format("waiting while another job loads its programs on {}", name);
  }
  try {
    open();
    if (std::optional<std::string> reason = shortage(phase)) return reason;
    const int64_t before = usable_bytes();
    load();
    overhead_bytes_ += std::max<int64_t>(before - usable_bytes(), 0);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kResourceExhausted) throw;
    if (!allocator_) return fmt::format("waiting for memory on {}, which other programs hold: {}", name, error.what());
    if (std::optional<std::string> reason = shortage(phase)) return reason;
    throw;
  }
  if (overhead_bytes_ > phase.reserve_bytes()) {
    // Another program that took memory meanwhile looks the same, so this is worth another attempt.
    fail(ErrorCode::kUnavailable,
         "{} lost {} to the job's context, libraries and kernels, and its plan allows {}; unless another program took "
         "memory meanwhile, this driver or these libraries need more than traind reserves",
         name, format_bytes(overhead_bytes_), format_bytes(phase.reserve_bytes()));
  }
  options_.log(fmt::format("{}: the context, libraries and kernels take {} of the {} reserved for them", name,
                           format_bytes(overhead_bytes_), format_bytes(phase.reserve_bytes())));
  return std::nullopt;
}

std::optional<std::string> JobDevice::shortage(const v1::PhasePlan& phase) const {
  const int64_t left = usable_bytes() + overhead_bytes_;
  if (phase.peak_bytes() <= left) return std::nullopt;
  return fmt::format("waiting for memory on {}: it needs {}, and other programs leave {} of {}", device_.name(),
                     format_bytes(phase.peak_bytes()), format_bytes(left), format_bytes(device_.gpu().memory_bytes()));
}

int64_t JobDevice::usable_bytes() const { return opened_.gpu->driver().free_bytes() + allocator_->stats().cached; }

}  // namespace traind
