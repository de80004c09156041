#include "worker/validation.h"

#include <numeric>

#include "base/error.h"

namespace traind {

Graph validation_graph(const Feed& feed, const Task& task, StateTable& table) {
  return feed.windows ? prediction_graph(task, table) : evaluation_graph(task, table);
}

PatchModel patch_model(Executor& executor, const std::function<void()>& on_batch) {
  return [&](std::span<const float> patches, std::span<float> probabilities) {
    on_batch();
    executor.write(ports::kSamples, std::as_bytes(patches));
    executor.read(executor.run(), ports::kPredictions, std::as_writable_bytes(probabilities));
  };
}

Validator::Validator(const Feed& feed, const Task& task, const ProgramPlan& plan, State& state, Arena& arena)
    : feed_(feed), loss_(task.loss), executor_(plan, state, arena) {
  if (feed.windows) return;
  loader_.emplace(feed.samples, feed.options);
  losses_.resize(feed.options.batch);
  if (task.model->segments_volumes) {
    dice_.resize(feed.options.batch * task.model_options.num_classes);
  } else if (task.loss == Loss::kCrossEntropy) {
    ranks_.resize(feed.options.batch);
  }
}

v1::Validation Validator::run(const Progress& progress) {
  v1::Validation result = loader_ ? run_batches(progress) : run_windows(progress);
  if (result.samples() == 0) fail(ErrorCode::kDataLoss, "no file of the validation set can be read");
  return result;
}

int64_t Validator::scored_classes() const { return std::max<int64_t>(feed_.samples.dataset().info().outputs, 2); }

v1::Validation Validator::run_batches(const Progress& progress) {
  double loss = 0;
  double top1 = 0;
  double top5 = 0;
  double dice = 0;
  int64_t samples = 0;
  struct Queued {
    Ticket ticket;
    int64_t count;
  };
  const auto collect = [&](const Queued& batch) {
    for (const auto& [port, values] :
         {std::pair(ports::kLoss, &losses_), {ports::kRank, &ranks_}, {ports::kDice, &dice_}}) {
      if (!values->empty()) executor_.read(batch.ticket, port, std::as_writable_bytes(std::span(*values)));
    }
    for (int64_t sample = 0; sample < batch.count; ++sample) {
      loss += losses_[sample];
      top1 += !ranks_.empty() && ranks_[sample] < 1;
      top5 += !ranks_.empty() && ranks_[sample] < 5;
      if (dice_.empty()) continue;
      const float* row = &dice_[sample * (dice_.size() / losses_.size())];
      dice += std::accumulate(row + 1, row + scored_classes(), 0.0) / (scored_classes() - 1);
    }
    samples += batch.count;
  };
  std::optional<Queued> latest;
  for (int64_t done = 0; done < feed_.batches_per_epoch(); ++done) {
    const Batch& batch = loader_->next();
    progress(batch.skipped);
    executor_.write(ports::kSamples, batch.inputs);
    executor_.write(ports::kTargets, batch.targets);
    if (const auto earlier = std::exchange(latest, Queued{executor_.run(), batch.count})) collect(*earlier);
  }
  if (latest) collect(*latest);
  v1::Validation result;
  result.set_loss(loss / samples);
  result.set_top1(top1 / samples);
  result.set_top5(top5 / samples);
  result.set_dice(dice / samples);
  result.set_samples(samples);
  return result;
}

v1::Validation Validator::run_windows(const Progress& progress) {
  const std::function<void()> on_batch = [&] { progress({}); };
  const VolumeScores scores =
      validate_volumes(feed_.samples, *feed_.windows, {.classes = scored_classes()}, patch_model(executor_, on_batch));
  progress(scores.skipped);
  v1::Validation result;
  result.set_loss(loss_ == Loss::kCrossEntropy ? scores.cross_entropy : (scores.cross_entropy + scores.dice_loss) / 2);
  result.set_dice(scores.dice);
  result.set_samples(scores.cases);
  return result;
}

}  // namespace traind
