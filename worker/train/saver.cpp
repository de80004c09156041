#include "worker/train/saver.h"

namespace traind {

bool Saver::is_due(int32_t step) const {
  const v1::CheckpointSpec& spec = recipe_.spec.checkpoint();
  const double seconds = std::chrono::duration<double>(Clock::now() - saved_time_).count();
  return (spec.every_steps() > 0 && step % spec.every_steps() == 0) ||
         (spec.every_seconds() > 0 && seconds >= spec.every_seconds());
}

void Saver::save(internal::Manifest manifest, const State& state) {
  keep_spare(std::move(manifest), state);
  use_spare();
}

void Saver::keep_spare(internal::Manifest manifest, const State& state) {
  drop_spare();
  flush();
  const std::filesystem::path folder = staging_folder_ / fmt::format("step-{}", manifest.cursor().step());
  spare_ =
      with_disk_check([&] { return std::make_unique<CheckpointDraft>(folder, std::move(manifest), recipe_, state); });
}

void Saver::use_spare() {
  if (!spare_) return;
  saved_step_ = spare_->step();
  saved_time_ = Clock::now();
  sealing_ = std::async(std::launch::async, [this, draft = std::move(spare_)] {
    internal::WorkerMessage message;
    *message.mutable_checkpoint() = with_disk_check([&] { return draft->seal(); });
    telemetry_.send(std::move(message));
  });
}

void Saver::rehearse(internal::Manifest manifest, const State& state) {
  keep_spare(std::move(manifest), state);
  std::filesystem::remove_all(with_disk_check([&] { return spare_->seal(); }).folder());
  drop_spare();
}

void Saver::check() {
  if (sealing_.valid() && sealing_.wait_for(Clock::duration::zero()) == std::future_status::ready) flush();
}

void Saver::flush() {
  if (sealing_.valid()) sealing_.get();
}

}  // namespace traind
