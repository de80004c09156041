// The graph computes its own loss, and any scores.

#include <cmath>

#include "engine/tasks/task.h"

namespace traind {
namespace {

// Each sample has its batch's scores, so their mean weighs each batch by its samples.
class MeanScorer final : public Scorer {
 public:
  explicit MeanScorer(const ScorerOptions& options) : names_(options.score_names), sums_(names_.size()) {}

  void add(const Sample& statistics) override {
    ++samples_;
    for (size_t score = 0; score < names_.size(); ++score) {
      sums_[score] += statistics.view<float>(score_statistic(names_[score])).front();
    }
  }

  void finish(const ProcessGroup& group) override {
    all_reduce(group, std::span(&samples_, 1));
    all_reduce(group, std::span(sums_));
  }

  Scores scores() const override {
    Scores means;
    for (size_t score = 0; score < names_.size(); ++score) {
      if (std::isfinite(sums_[score])) means[names_[score]] = sums_[score] / samples_;
    }
    return means;
  }

  std::optional<ClassScores> class_scores(int64_t /*output*/) const override { return std::nullopt; }

 private:
  std::vector<std::string> names_;
  std::vector<double> sums_;
  double samples_ = 0;
};

int64_t scorer_bytes(const ScorerOptions& options) {
  const int64_t scores = std::ssize(options.score_names);
  return options.bytes_of_sums(scores) + options.batch * scores * int64_t{sizeof(float)};
}

}  // namespace

const TaskDef& custom_task() {
  static const TaskDef task{
      .name = "custom",
      .takes_logits = false,
      .losses = {{"model", {}, nullptr}},
      .metric = kLossOutput,
      .scorer = [](const ScorerOptions& options) -> std::unique_ptr<Scorer> {
        return std::make_unique<MeanScorer>(options);
      },
      .scorer_bytes = scorer_bytes,
  };
  return task;
}

}  // namespace traind
