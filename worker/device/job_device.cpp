#include "worker/device/job_device.h"

#include <fcntl.h>
#include <sys/file.h>

#include <chrono>
#include <thread>

#include "base/error.h"
#include "base/file.h"
#include "base/text.h"
#include "base/utf8.h"
#include "engine/collectives/ranks.h"
#include "proto/status.h"
#include "worker/link/log.h"

namespace traind {
namespace {

constexpr std::chrono::milliseconds kRetryInterval{250};

// The process ends when the daemon has read this.
void send_restart(Reporter& reporter, const std::string& reason) {
  internal::WorkerMessage message;
  message.mutable_failure()->set_code(to_status_code(ErrorCode::kUnavailable));
  message.mutable_failure()->set_message(valid_utf8(reason));
  message.mutable_failure()->set_cause(internal::Failure::CAUSE_RESTART);
  reporter.send(message);
}

}  // namespace

JobDevice::JobDevice(const v1::Device& device, std::string lock_file, const std::string& cache, Reporter& reporter,
                     int ranks)
    : device_(device),
      lock_file_(std::move(lock_file)),
      ranks_(ranks),
      kept_(device.gpu(), cache),
      options_{.cache_folder = gpu_cache_folder(cache),
               .log = [](const std::string& line) { log("{}", line); },
               .warn = [](const std::string& line) { log("{}", line); },
               .abandon = std::bind_front(send_restart, std::ref(reporter)),
               .disabled = {device.gpu().disabled().begin(), device.gpu().disabled().end()}} {}

JobDevice::JobDevice(const internal::TrainTask& task, Reporter& reporter, const gpu::Choices& pinned)
    : JobDevice(task.device(), task.device_lock_file(), task.folders().cache(), reporter,
                std::max(task.membership().ranks(), 1)) {
  options_.pinned_choices = pinned;
  options_.warn = [&reporter](const std::string& warning) {
    internal::WorkerMessage message;
    message.set_warning(valid_utf8(warning));
    reporter.send(message);
  };
}

JobDevice::JobDevice(const internal::Query& query, Reporter& reporter)
    : JobDevice(query.device(), query.device_lock_file(), query.folders().cache(), reporter, 0) {}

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
  const int64_t reserved = kept_.reserve().exchange_bytes;
  exchange_bytes_ = std::min(taken, reserved);  // The rest may be another job's.
  options_.log(fmt::format("{}: connecting to the other ranks took {} of the {} reserved for that", device_.name(),
                           format_bytes(taken), format_bytes(reserved)));
  if (ranks.rank() == 0 && kept_.note_excess(&GpuReserve::exchange_bytes, "connecting", taken - reserved)) {
    options_.warn(
        fmt::format("connecting the ranks takes {} of each GPU, and the job's plan allows {}; later plans will "
                    "allow for that",
                    format_bytes(taken), format_bytes(reserved)));
  }
}

void JobDevice::open() {
  if (allocator_) return;
  opened_ = open_device(device_.name(), options_);
  allocator_.emplace(*opened_.backend);
  if (opened_.gpu == nullptr) return;
  // A driver tells only the sum of this context and all other programs.
  overhead_bytes_ = std::min(device_.gpu().memory_bytes() - usable_bytes(), kept_.reserve().context_bytes);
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
    throw gpu::DeviceError(
        fmt::format("{}, though {} has room for the job's plan; raise --gpu-reserve", error.what(), name));
  }
  check_reserve(phase);
  return std::nullopt;
}

void JobDevice::check_reserve(const v1::PhasePlan& phase) const {
  const GpuReserve& reserve = kept_.reserve();
  const int64_t allowed = phase.reserve_bytes() - (ranks_ > 1 && !reserve.fixed_bytes ? reserve.exchange_bytes : 0);
  const int64_t excess = overhead_bytes_ - allowed;
  // Tuning loads the losers' kernels too, so it is like other tuning. Any other load is like that of the same phase.
  const bool has_tuned = opened_.gpu->stats().tuned_launches > 0;
  const std::string occasion = has_tuned ? "tuning" : fmt::format("{} {}", phase.state_bytes(), phase.arena_bytes());
  const bool is_confirmed = !reserve.fixed_bytes && kept_.note_excess(&GpuReserve::library_bytes, occasion, excess);
  if (excess <= 0) {
    return options_.log(fmt::format("{}: the context, libraries and kernels take {} of the {} reserved for them",
                                    device_.name(), format_bytes(overhead_bytes_), format_bytes(allowed)));
  }
  const std::string what = fmt::format("{} lost {} to the job's context, libraries and kernels, and its plan allows {}",
                                       device_.name(), format_bytes(overhead_bytes_), format_bytes(allowed));
  if (reserve.fixed_bytes) return options_.warn(what + "; raise --gpu-reserve, or leave it out");
  if (ranks_ == 0) return options_.warn(what);  // A query is over before a new one could start.
  if (is_confirmed) throw gpu::RestartNeeded(what + "; plans will allow for that from now on");
  throw gpu::RestartNeeded(fmt::format("{}; {} may have taken it, so the job starts again", what,
                                       has_tuned ? "tuning or another program" : "another program"));
}

std::optional<std::string> JobDevice::shortage(const v1::PhasePlan& phase) const {
  const int64_t left = usable_bytes() + overhead_bytes_ + exchange_bytes_;
  if (phase.peak_bytes() <= left) return std::nullopt;
  return fmt::format("waiting for memory on {}: it needs {}, and other programs leave {} of {}", device_.name(),
                     format_bytes(phase.peak_bytes()), format_bytes(left), format_bytes(device_.gpu().memory_bytes()));
}

int64_t JobDevice::usable_bytes() const { return opened_.gpu->driver().free_bytes() + allocator_->stats().cached; }

}  // namespace traind
