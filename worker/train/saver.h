#pragma once

#include <chrono>
#include <future>
#include <memory>

#include "worker/checkpoint/checkpoint.h"
#include "worker/train/telemetry.h"

namespace traind {

// Runs `write`, and tells the daemon if it fails for lack of room.
template <typename Write>
auto with_disk_check(Write write) {
  try {
    return write();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kResourceExhausted) throw;
    throw RemediableError(error, internal::Failure::CAUSE_DISK_FULL);
  }
}

// Makes an attempt's checkpoints while training goes on. Training waits for a draft only. Another thread seals it and
// reports it, one at a time and in order, and the next call here throws if that failed.
// For one training thread. The destructor waits for the checkpoint that is on its way.
class Saver {
 public:
  // `saved_step` is that of the job's latest checkpoint, or -1. The references must outlive this.
  Saver(std::filesystem::path staging_folder, const Recipe& recipe, Telemetry& telemetry, int32_t saved_step)
      : staging_folder_(std::move(staging_folder)), recipe_(recipe), telemetry_(telemetry), saved_step_(saved_step) {}

  // That of the latest checkpoint, which may still be on its way.
  int32_t saved_step() const { return saved_step_; }
  // By checkpoint.every_steps and every_seconds.
  bool is_due(int32_t step) const;

  // The manifest is as CheckpointDraft wants it, and the steps up to its own must have been recorded.
  void save(internal::Manifest manifest, const State& state);

  // A spare is a draft that becomes a checkpoint only if it is used. Using or dropping none does nothing.
  void keep_spare(internal::Manifest manifest, const State& state);
  void use_spare();
  void drop_spare() { spare_.reset(); }

  // Writes a whole checkpoint and deletes it, for timing that.
  void rehearse(internal::Manifest manifest, const State& state);

  // Does not wait.
  void check();
  // Returns once every checkpoint is durable and reported.
  void flush();

 private:
  using Clock = std::chrono::steady_clock;

  const std::filesystem::path staging_folder_;
  const Recipe& recipe_;
  Telemetry& telemetry_;
  int32_t saved_step_;
  Clock::time_point saved_time_ = Clock::now();
  std::unique_ptr<CheckpointDraft> spare_;
  std::future<void> sealing_;
};

}  // namespace traind
