#include "worker/validation.h"

#include <bitset>

#include "base/error.h"
#include "proto/scores.h"

namespace traind {
namespace {

using ClassSet = std::bitset<kMaxVoxelClasses>;

// For each sample of a batch of masks, the classes that it has.
std::vector<ClassSet> classes_in(std::span<const std::byte> masks, int64_t samples) {
  std::vector<ClassSet> classes(samples);
  const size_t voxels = masks.size() / samples;
  for (int64_t sample = 0; sample < samples; ++sample) {
    for (const std::byte label : masks.subspan(sample * voxels, voxels))
      classes[sample][std::to_integer<size_t>(label)] = true;
  }
  return classes;
}

}  // namespace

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

Validator::Validator(const Feed& feed, const Task& task, const ProgramPlan& plan, State& state, Arena& arena, Team team)
    : feed_(feed),
      loss_(task.loss),
      outputs_(task.model_options.num_classes),
      team_(team),
      executor_(plan, state, arena) {
  if (feed.windows) return;
  loader_.emplace(feed.samples, feed.options_of(team.rank()));
  losses_.resize(feed.options.batch);
  if (task.loss == Loss::kMeanSquaredError) return;
  if (task.model->segments) {
    dice_.resize(feed.options.batch * task.model_options.num_classes);
  } else {
    ranks_.resize(feed.options.batch);
  }
}

v1::Validation Validator::run(const Progress& progress) {
  Sums own = loader_ ? run_batches(progress) : run_windows(progress);
  std::array sums{own.samples, own.loss, own.top1, own.top5};
  team_.add_up(sums);
  const auto [samples, loss, top1, top5] = sums;
  if (!own.dice.sums().empty()) team_.add_up(own.dice.sums());
  if (samples == 0) fail(ErrorCode::kDataLoss, "no file of the validation set can be read");
  v1::Validation result;
  result.set_loss(loss / samples);
  if (!ranks_.empty()) result.set_top1(top1 / samples);
  if (!ranks_.empty() && outputs_ > kTop5Classes) result.set_top5(top5 / samples);
  if (const std::optional<double> dice = own.dice.mean()) result.set_dice(*dice);
  met_absent_classes_ = own.dice.has_absent_classes(samples);
  result.set_samples(static_cast<int32_t>(samples));
  return result;
}

Validator::Sums Validator::run_batches(const Progress& progress) {
  Sums sums{.dice = MeanDice(dice_.empty() ? 0 : outputs_)};
  struct Queued {
    Ticket ticket;
    int64_t count;
    std::vector<ClassSet> labelled;
  };
  const auto collect = [&](const Queued& batch) {
    for (const auto& [port, values] :
         {std::pair(ports::kLoss, &losses_), {ports::kRank, &ranks_}, {ports::kDice, &dice_}}) {
      if (!values->empty()) executor_.read(batch.ticket, port, std::as_writable_bytes(std::span(*values)));
    }
    for (int64_t sample = 0; sample < batch.count; ++sample) {
      sums.loss += losses_[sample];
      sums.top1 += !ranks_.empty() && ranks_[sample] < 1;
      sums.top5 += !ranks_.empty() && ranks_[sample] < 5;
      if (dice_.empty()) continue;
      for (int64_t k = 1; k < outputs_; ++k) {
        const float dice = dice_[sample * outputs_ + k];
        const bool is_labelled = batch.labelled[sample][k];
        // The graph gives 1 to a class that neither side has, and 0 to one that was only predicted.
        if (is_labelled || dice == 0) sums.dice.add(k, dice, is_labelled);
      }
    }
    sums.samples += batch.count;
  };
  std::optional<Queued> latest;
  for (int64_t done = 0; done < feed_.batches_per_epoch(); ++done) {
    const Batch& batch = loader_->next();
    progress(batch.skipped);
    executor_.write(ports::kSamples, batch.inputs);
    executor_.write(ports::kTargets, batch.targets);
    Queued queued{executor_.run(), batch.count};
    if (!dice_.empty()) queued.labelled = classes_in(batch.targets, feed_.options.batch);
    if (const auto earlier = std::exchange(latest, std::move(queued))) collect(*earlier);
  }
  if (latest) collect(*latest);
  return sums;
}

Validator::Sums Validator::run_windows(const Progress& progress) {
  const std::function<void()> on_batch = [&] { progress({}); };
  const VolumeScoring scoring{.rank = team_.rank(), .ranks = team_.size()};
  const VolumeScores scores =
      validate_volumes(feed_.samples, *feed_.windows, scoring, patch_model(executor_, on_batch));
  progress(scores.skipped);
  const double loss =
      loss_ == Loss::kCrossEntropy ? scores.cross_entropy : (scores.cross_entropy + scores.dice_loss) / 2;
  const auto cases = static_cast<double>(scores.cases);
  return {.samples = cases, .loss = loss * cases, .dice = scores.dice};
}

}  // namespace traind
