#include "worker/validation.h"

namespace traind {
namespace {

double metric_of(const v1::ValidationSpec& spec, const v1::Validation& result) {
  if (spec.metric() == "loss") return result.loss();
  return spec.metric() == "top5" ? result.top5() : result.top1();
}

bool is_better(const v1::ValidationSpec& spec, double value, double other) {
  return spec.metric() == "loss" ? value < other : value > other;
}

}  // namespace

QueuedBatch queue_batch(Executor& executor, const Batch& batch) {
  executor.write(ports::kSamples, batch.inputs);
  executor.write(ports::kTargets, batch.targets);
  return {executor.run(), batch.count};
}

Validator::Validator(const Phase& phase, const ProgramPlan& plan, State& state, Arena& arena)
    : loader_(phase.validation->samples, phase.validation->options),
      executor_(plan, state, arena),
      batches_(phase.validation->batches_per_epoch()),
      losses_(phase.validation->options.batch),
      ranks_(phase.task.loss == Loss::kCrossEntropy ? losses_.size() : 0) {}

v1::Validation Validator::run(const std::function<void(const Batch&)>& on_batch) {
  double loss = 0;
  double top1 = 0;
  double top5 = 0;
  int64_t samples = 0;
  const auto collect = [&](const QueuedBatch& batch) {
    executor_.read(batch.ticket, ports::kLoss, std::as_writable_bytes(std::span(losses_)));
    if (!ranks_.empty()) executor_.read(batch.ticket, ports::kRank, std::as_writable_bytes(std::span(ranks_)));
    for (int64_t sample = 0; sample < batch.count; ++sample) {
      loss += losses_[sample];
      top1 += !ranks_.empty() && ranks_[sample] < 1;
      top5 += !ranks_.empty() && ranks_[sample] < 5;
    }
    samples += batch.count;
  };
  std::optional<QueuedBatch> latest;
  for (int64_t done = 0; done < batches_; ++done) {
    const Batch& batch = loader_.next();
    on_batch(batch);
    if (const auto earlier = std::exchange(latest, queue_batch(executor_, batch))) collect(*earlier);
  }
  if (latest) collect(*latest);
  if (samples == 0) fail(ErrorCode::kDataLoss, "no file of the validation set can be read; the log names them");
  v1::Validation result;
  result.set_loss(loss / samples);
  result.set_top1(top1 / samples);
  result.set_top5(top5 / samples);
  result.set_samples(samples);
  return result;
}

bool validates_after(const v1::ValidationSpec& spec, int64_t epoch) {
  return epoch >= spec.skip_until_epoch() && epoch % spec.every_epochs() == 0;
}

bool track_best(const v1::ValidationSpec& spec, const v1::Validation& result, internal::Cursor& cursor) {
  const bool best = !cursor.has_best() || is_better(spec, metric_of(spec, result), metric_of(spec, cursor.best()));
  if (best) *cursor.mutable_best() = result;
  cursor.set_validations_since_best(best ? 0 : cursor.validations_since_best() + 1);
  return best;
}

std::optional<std::string> reason_to_stop(const v1::ValidationSpec& spec, const internal::Cursor& cursor) {
  if (!cursor.has_best()) return std::nullopt;
  const double best = metric_of(spec, cursor.best());
  if (spec.has_target() && !is_better(spec, spec.target(), best)) {
    return fmt::format("{} reached {:.4g}, and the target is {}", spec.metric(), best, spec.target());
  }
  if (spec.has_patience() && cursor.validations_since_best() >= spec.patience()) {
    return fmt::format("the patience is spent: {} has not improved on {:.4g}, at step {}, in {} validations",
                       spec.metric(), best, cursor.best().step(), spec.patience());
  }
  return std::nullopt;
}

}  // namespace traind
