#include "worker/config/graphs.h"

namespace traind {

std::vector<Graph> step_graphs(const Recipe& recipe, const Phase& phase, StateTable& table) {
  std::vector<Graph> graphs;
  graphs.reserve(3);
  if (phase.micro_batch() == phase.share()) {
    graphs.push_back(training_graph(phase.train_step, recipe.optimizer, phase.schedule, table));
    return graphs;
  }
  graphs.push_back(accumulation_graph(phase.train_step, phase.share(), table));
  if (const int64_t rest = phase.share() % phase.micro_batch(); rest > 0) {
    StepConfig shorter = phase.train_step;
    shorter.batch = shorter.batch.with_batch_size(rest);
    graphs.push_back(accumulation_graph(shorter, phase.share(), table));
  }
  graphs.push_back(update_graph(phase.train_step, recipe.optimizer, phase.schedule, table));
  return graphs;
}

int64_t runs_per_step(const Phase& phase, size_t index) { return index == 0 ? phase.share() / phase.micro_batch() : 1; }

Graph validation_graph(const Feed& feed, const StepConfig& config, StateTable& table) {
  return feed.windows ? prediction_graph(config, table) : evaluation_graph(config, table);
}

std::optional<Graph> short_validation_graph(const Feed& feed, StepConfig config, StateTable& table) {
  if (!config.task->has_own_loss() || feed.short_batch() == 0) return std::nullopt;
  config.batch = config.batch.with_batch_size(feed.short_batch());
  return evaluation_graph(config, table);
}

ScorerOptions scorer_options(const Feed& feed, const StepConfig& config, bool keeps_confusion) {
  int64_t boxes = 0;
  for (int64_t position = 0; config.task->has_boxes() && position < feed.samples.size(); ++position) {
    boxes += std::ssize(feed.samples.dataset().boxes_of(feed.samples[position]).boxes);
  }
  return {.outputs = config.model_options.num_classes,
          .samples = feed.samples.size(),
          .batch = feed.options.batch,
          .ranks = feed.options.ranks,
          .keeps_confusion = keeps_confusion,
          .dataset = &feed.samples.dataset(),
          .transform = feed.options.transform,
          .boxes = boxes,
          .score_names = config.score_names};
}

int64_t validation_bytes(const Feed& feed, const StepConfig& config, bool keeps_confusion) {
  // A class's scores are held by the result, a message and a manifest, whose JSON takes the most.
  constexpr int64_t kPerListedClass = 4 << 10;
  // A graph's own loss takes a copy of a batch that has gaps.
  const int64_t staged = config.task->has_own_loss() && config.batch.has_image() ? config.batch.bytes() : 0;
  return feed.bytes() + staged + config.task->scorer_bytes(scorer_options(feed, config, keeps_confusion)) +
         std::min(config.model_options.num_classes, kMostListedClasses) * kPerListedClass;
}

}  // namespace traind
