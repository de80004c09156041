#include "worker/inference/validation.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <tuple>

#include "base/error.h"
#include "base/utf8.h"
#include "engine/training/index_faults.h"
#include "proto/scores.h"
#include "worker/config/graphs.h"

namespace traind {
namespace {

// What each of a validation's lists may take of a message, which has 4 MiB at most.
constexpr int64_t kMostListBytes = 768 << 10;
constexpr size_t kMostTextBytes = 200;

std::string shortened(const std::string& text) {
  return text.size() > kMostTextBytes ? valid_utf8(text.substr(0, kMostTextBytes)) + "..." : text;
}

// Keeps the mistakes with the most missed and false boxes, then those of the highest loss, and then the earlier sample.
class WorstMistakes {
 public:
  explicit WorstMistakes(int64_t count) : count_(count) {}

  // For a mistake without boxes.
  bool would_keep(double loss) const {
    return std::ssize(kept_) < count_ || (count_ > 0 && loss > kept_.rbegin()->first.loss);
  }

  void add(int64_t index, double loss, Mistake mistake) {
    mistake.label = shortened(mistake.label);
    mistake.predicted = shortened(mistake.predicted);
    const Rank rank{mistake.missed_boxes.value_or(0) + mistake.false_boxes.value_or(0), loss, index};
    const auto added = kept_.emplace(rank, std::move(mistake)).first;
    if (std::ssize(kept_) > kBoxExamples) {
      // Only the first are drawn, so only they keep their boxes.
      const auto undrawn = std::next(kept_.begin(), kBoxExamples);
      (rank < undrawn->first ? undrawn : added)->second.boxes.reset();
    }
    if (std::ssize(kept_) > count_) kept_.erase(std::prev(kept_.end()));
  }

  void list(const Dataset& dataset, Validator::Result& result) const {
    for (int64_t bytes = 0; const auto& [rank, mistake] : kept_) {
      if (bytes > kMostListBytes) break;
      v1::Mistake& listed = *result.validation.add_mistakes();
      listed.set_path(escaped_utf8(dataset.name(rank.index)));
      listed.set_label(mistake.label);
      listed.set_predicted(mistake.predicted);
      listed.set_loss(rank.loss);
      if (mistake.missed_boxes) listed.set_missed_boxes(*mistake.missed_boxes);
      if (mistake.false_boxes) listed.set_false_boxes(*mistake.false_boxes);
      result.mistaken.push_back(rank.index);
      if (mistake.boxes) result.boxes.push_back(mistake.boxes);
      bytes += listed.ByteSizeLong();
    }
  }

 private:
  struct Rank {
    int32_t wrong_boxes;
    double loss;
    int64_t index;

    // The worse one comes first.
    bool operator<(const Rank& other) const {
      return std::tie(other.wrong_boxes, other.loss, index) < std::tie(wrong_boxes, loss, other.index);
    }
  };

  int64_t count_;
  std::map<Rank, Mistake> kept_;
};

void list_classes(const Scorer& scorer, int64_t outputs, const OutputName& name_of, v1::Validation& validation) {
  int64_t bytes = 0;
  for (int64_t output = 0; output < outputs; ++output) {
    if (validation.classes_size() == kMostListedClasses || bytes > kMostListBytes) {
      return validation.set_omitted_classes(outputs - output);
    }
    const std::optional<ClassScores> own = scorer.class_scores(output);
    if (!own) continue;
    v1::ClassScores& listed = *validation.add_classes();
    listed.set_name(name_of(output));
    listed.set_samples(own->samples);
    listed.mutable_scores()->insert(own->scores.begin(), own->scores.end());
    bytes += listed.ByteSizeLong();
  }
}

void list_confusion(std::vector<ConfusionCell> cells, const OutputName& name_of, v1::Validation& validation) {
  std::ranges::sort(cells, {},
                    [](const ConfusionCell& cell) { return std::tuple(-cell.count, cell.label, cell.predicted); });
  for (int64_t bytes = 0; const ConfusionCell& cell : cells) {
    if (bytes > kMostListBytes) break;
    v1::ConfusionCell& listed = *validation.add_confusion();
    listed.set_label(name_of(cell.label));
    listed.set_predicted(name_of(cell.predicted));
    listed.set_count(cell.count);
    bytes += listed.ByteSizeLong();
  }
  validation.set_omitted_cells(std::ssize(cells) - validation.confusion_size());
}

}  // namespace

PatchModel patch_model(Executor& executor, IndexErrors& errors, const std::function<void()>& on_batch) {
  return [&](std::span<const float> patches, std::span<float> probabilities) {
    on_batch();
    executor.write(fields::kImage, std::as_bytes(patches));
    executor.read(executor.run(), ports::kPredictions, std::as_writable_bytes(probabilities));
    errors.read(executor);
    errors.refuse_any();
  };
}

Validator::Validator(const Feed& feed, StepConfig config, const Options& options, const ProgramPlan& plan,
                     const std::optional<ProgramPlan>& short_plan, State& state, Arena& arena, ProcessGroup group)
    : feed_(feed),
      config_(std::move(config)),
      options_(options),
      group_(group),
      executor_(plan, state, arena),
      window_errors_(plan, config_) {
  if (feed.windows) return;
  if (short_plan) short_executor_.emplace(*short_plan, state, arena);
  loader_.emplace(feed.samples, feed.options_of(group.rank(), arena.allocator().backend().pinned_memory()));
  for (const Buffer& buffer : plan.program.buffers) {
    if (buffer.kind == BufferKind::kOutput) outputs_[buffer.name].resize(buffer.bytes / sizeof(float));
  }
}

Validator::Result Validator::run(const Progress& progress) {
  const TaskDef& task = *config_.task;
  const OutputName name_of = [&](int64_t output) {
    return output < std::ssize(options_.names) ? options_.names[output] : std::to_string(output);
  };
  const std::unique_ptr<Scorer> scorer = task.scorer(scorer_options(feed_, config_, options_.lists_confusion));
  WorstMistakes worst(options_.mistakes);
  struct {
    double samples = 0;
    double loss = 0;
    double weight = 0;
  } sums;
  const TakeSample take = [&](int64_t index, double loss, double weight, const Sample& statistics) {
    sums = {sums.samples + 1, sums.loss + loss, sums.weight + weight};
    scorer->add(statistics);
    double own = weight > 0 ? loss / weight : 0;
    if (std::isnan(own)) own = INFINITY;  // NaN has no place in an order.
    if (options_.mistakes == 0 || (!task.has_boxes() && !worst.would_keep(own))) return;
    std::optional<Mistake> mistake = task.mistake ? task.mistake(statistics, name_of) : scorer->latest_mistake(name_of);
    if (mistake) worst.add(index, own, std::move(*mistake));
  };
  loader_ ? run_batches(progress, take) : run_windows(progress, take);
  all_reduce(group_, std::span(&sums, 1));
  if (sums.samples == 0) fail(ErrorCode::kDataLoss, "no file of the validation set can be read");
  scorer->finish(group_);

  Result result;
  v1::Validation& validation = result.validation;
  validation.set_samples(static_cast<int32_t>(sums.samples));
  validation.set_loss(sums.weight > 0 ? sums.loss / sums.weight : sums.loss);
  set_scores(validation, scorer->scores());
  list_classes(*scorer, config_.model_options.num_classes, name_of, validation);
  list_confusion(scorer->confusion(), name_of, validation);
  worst.list(feed_.samples.dataset(), result);
  return result;
}

double Validator::estimate_seconds(double limit, const std::function<void()>& on_batch) {
  struct Enough {};
  const auto start = std::chrono::steady_clock::now();
  const auto elapsed = [&] { return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(); };
  // A part is a batch, or a case that is taken through windows.
  const int64_t parts =
      loader_ ? feed_.batches_per_epoch() : (feed_.samples.size() + group_.size() - 1) / group_.size();
  int64_t done = 0;
  const auto stop_if_late = [&] {
    if (done > 0 && elapsed() > limit) throw Enough();
  };
  try {
    if (loader_) {
      run_batches(
          [&](auto /*skipped*/) {
            on_batch();
            stop_if_late();
            ++done;
          },
          [](auto&&... /*sample*/) {});
    } else {
      run_windows([&](auto /*skipped*/) { on_batch(); },
                  [&](auto&&... /*sample*/) {
                    ++done;
                    stop_if_late();
                  });
    }
  } catch (const Enough&) {
    return elapsed() * parts / done;
  }
  return elapsed();
}

Validator::Queued Validator::queue(const Batch& batch) {
  const bool is_short = short_executor_ && batch.count <= feed_.short_batch();
  Executor& executor = is_short ? *short_executor_ : executor_;
  const int64_t places = is_short ? feed_.short_batch() : feed_.options.batch;
  if (config_.task->has_own_loss()) executor.write_scalar(ports::kFirstSample, static_cast<int32_t>(batch.indices[0]));
  for (const auto& [name, tensor] : batch.tensors) {
    const int64_t each = std::ssize(tensor) / feed_.options.batch;
    if (!config_.task->has_own_loss() || batch.count == places) {
      executor.write_pinned(name, std::span(tensor).first(places * each));
      continue;
    }
    // Photos that turned out to be damaged leave gaps. The others repeat there, as zeros would count in the loss.
    std::vector<std::byte> filled(places * each);
    for (int64_t place = 0; place < places; ++place) {
      std::ranges::copy(std::span(tensor).subspan(place % batch.count * each, each), filled.begin() + place * each);
    }
    executor.write(name, filled);
  }
  return {&executor, executor.run(), places, {batch.indices.begin(), batch.indices.begin() + batch.count}};
}

void Validator::collect(const Queued& batch, const TakeSample& take) {
  const auto part_of = [&](std::vector<float>& values, int64_t first, int64_t count) {
    const size_t each = values.size() / feed_.options.batch;
    return std::span(values).subspan(first * each, count * each);
  };
  for (auto& [name, values] : outputs_) {
    batch.executor->read(batch.ticket, name, std::as_writable_bytes(part_of(values, 0, batch.places)));
  }
  for (int64_t place = 0; int64_t index : batch.indices) {
    Sample statistics;
    statistics.add(kSampleIndex, std::span(&index, 1));
    for (auto& [name, values] : outputs_) statistics.add(name, part_of(values, place, 1));
    ++place;
    if (const std::span failed = statistics.view<float>(ports::kFailedCheck); !failed.empty() && failed[0] > 0) {
      fail_for_index(config_, Mode::kEvaluation, feed_.samples.dataset(), {std::llround(failed[0]), index});
    }
    const std::span weight = statistics.view<float>(ports::kLossWeight);
    take(index, statistics.view<float>(ports::kLoss)[0], weight.empty() ? 1 : weight[0], statistics);
  }
}

// A batch is queued before the one before it is read, so that the device always has work.
void Validator::run_batches(const Progress& progress, const TakeSample& take) {
  std::optional<Queued> latest;
  for (int64_t done = 0; done < feed_.batches_per_epoch(); ++done) {
    if (latest) latest->executor->wait_for_uploads();
    const Batch& batch = loader_->next();
    progress(batch.skipped);
    if (batch.count == 0) continue;
    if (const auto earlier = std::exchange(latest, queue(batch))) collect(*earlier, take);
  }
  if (latest) collect(*latest, take);
}

void Validator::run_windows(const Progress& progress, const TakeSample& take) {
  const std::function<void()> on_batch = [&] { progress({}); };
  const VolumeScoring share{.rank = group_.rank(), .ranks = group_.size(), .gallery = options_.gallery};
  progress(config_.task->validate_volumes(feed_.samples, *feed_.windows, share, config_.loss,
                                          patch_model(executor_, window_errors_, on_batch), take));
}

}  // namespace traind
