#include "worker/train/telemetry.h"

#include "base/utf8.h"
#include "engine/data/buckets/outage.h"

#include <unistd.h>

#include <chrono>
#include <fstream>

namespace traind {
namespace {

constexpr std::chrono::milliseconds kInterval{200};
constexpr size_t kMaxStepsPerReport = 4096;

int64_t resident_bytes() {
  int64_t mapped_pages = 0;
  int64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return resident_pages * ::sysconf(_SC_PAGESIZE);
}

}  // namespace

Telemetry::Telemetry(Reporter& reporter, Status status) : reporter_(reporter), status_(std::move(status)) {
  steps_.reserve(kMaxStepsPerReport);
  thread_ = std::thread(&Telemetry::run, this);
}

Telemetry::~Telemetry() {
  {
    const std::scoped_lock lock(mutex_);
    queue_progress();
    closing_ = true;
  }
  queued_.notify_one();
  thread_.join();
}

void Telemetry::watch(const Allocator& allocator) {
  const std::scoped_lock lock(mutex_);
  allocator_ = &allocator;
}

void Telemetry::record(const Step& step, const Status& status) {
  const std::scoped_lock lock(mutex_);
  steps_.push_back(step);
  status_ = status;
  if (steps_.size() == kMaxStepsPerReport) queue_progress();
}

void Telemetry::set_data_wait(const std::optional<v1::DataWait>& wait) {
  const std::scoped_lock lock(mutex_);
  data_wait_ = wait;
}

void Telemetry::report(const Status& status) {
  const std::scoped_lock lock(mutex_);
  status_ = status;
  queue_progress();
  queued_.notify_one();
}

void Telemetry::send(internal::WorkerMessage message) {
  const std::scoped_lock lock(mutex_);
  queue_progress();
  queue_.push_back(std::move(message));
  queued_.notify_one();
}

void Telemetry::queue_progress() {
  internal::Progress& progress = *queue_.emplace_back().mutable_progress();
  for (const Step& step : steps_) {
    v1::StepRecord& record = *progress.add_steps();
    record.set_step(step.step);
    record.set_loss(step.loss);
    record.set_lr(step.lr);
    record.set_elapsed_seconds(step.elapsed_seconds);
    record.set_phase(step.phase);
    record.set_allocated_bytes(step.allocated_bytes);
    record.set_cached_bytes(step.cached_bytes);
  }
  steps_.clear();
  progress.set_epoch(status_.epoch);
  progress.set_phase(status_.phase);
  progress.set_samples_per_second(status_.samples_per_second);
  progress.set_eta_seconds(status_.eta_seconds);
  progress.set_data_wait_seconds(status_.data_wait_seconds);
  if (data_wait_) *progress.mutable_data_wait() = *data_wait_;
  progress.set_skipped_samples(status_.skipped_samples);
  progress.set_wrong_kernels(status_.wrong_kernels);
  const std::string trouble = store_trouble();
  progress.set_waiting_reason(trouble.empty() ? status_.waiting_reason : valid_utf8(trouble));

  const MemoryStats stats = allocator_ ? allocator_->stats() : MemoryStats();
  v1::MemoryUsage& memory = *progress.mutable_memory();
  memory.set_allocated_bytes(stats.allocated);
  memory.set_max_allocated_bytes(stats.max_allocated);
  memory.set_cached_bytes(stats.cached);
  memory.set_max_cached_bytes(stats.max_cached);
  memory.set_resident_bytes(resident_bytes());
  memory.set_cache_releases(status_.cache_releases);
}

void Telemetry::run() {
  std::unique_lock lock(mutex_);
  while (!closing_ || !queue_.empty()) {
    if (!queued_.wait_for(lock, kInterval, [&] { return !queue_.empty(); })) queue_progress();
    const internal::WorkerMessage message = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    reporter_.send(message);
    lock.lock();
  }
}

}  // namespace traind
