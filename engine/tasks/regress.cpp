// Each sample has a row of numbers.

#include <fmt/format.h>

#include <cmath>

#include "engine/ops/loss.h"
#include "engine/tasks/task.h"

namespace traind {
namespace {

Loss mse(Value outputs, Value targets, const LossOptions& /*options*/, StateTable& /*state*/) {
  return {mean_per_sample(mean_squared_error(outputs, targets))};
}

Loss l1(Value outputs, Value targets, const LossOptions& /*options*/, StateTable& /*state*/) {
  return {mean_absolute_error(outputs, targets)};
}

Loss huber(Value outputs, Value targets, const LossOptions& options, StateTable& /*state*/) {
  return {huber_loss(outputs, targets, options.delta)};
}

std::vector<NamedValue> statistics(Value outputs, Value targets, const LossOptions& /*loss*/) {
  return {{"truth", targets}, {"predicted", outputs}};
}

// Each score is scikit-learn's, which is the plain mean over the targets.
class ErrorScorer final : public Scorer {
 public:
  explicit ErrorScorer(const ScorerOptions& options) : moments_(options.outputs), errors_(options.outputs) {}

  void add(const Sample& statistics) override {
    const std::span truth = statistics.view<float>("truth");
    const std::span predicted = statistics.view<float>("predicted");
    ++samples_;
    for (size_t target = 0; target < truth.size(); ++target) {
      const double error = double{predicted[target]} - truth[target];
      errors_[target].absolute += std::abs(error);
      errors_[target].squared += error * error;
      // Welford's update keeps the spread of large values that differ little.
      Moments& moments = moments_[target];
      const double distance = truth[target] - moments.mean;
      moments.mean += distance / samples_;
      moments.spread += distance * (truth[target] - moments.mean);
    }
  }

  void finish(const ProcessGroup& group) override {
    if (group.size() == 1) return;
    const double own = samples_;
    all_reduce(group, std::span(&samples_, 1));
    all_reduce(group, std::span(errors_));
    std::vector<double> means;
    means.reserve(moments_.size());
    for (const Moments& moments : moments_) means.push_back(moments.mean * own);
    group.all_reduce(means);
    for (size_t target = 0; Moments& moments : moments_) {
      moments.spread += own * std::pow(moments.mean - means[target++] / samples_, 2);
    }
    all_reduce(group, std::span(moments_));  // Only the spreads are used from here on.
  }

  Scores scores() const override {
    Scores means;
    for (int64_t target = 0; target < std::ssize(errors_); ++target) {
      for (const auto& [name, value] : scores_of(target)) means[name] += value / std::ssize(errors_);
    }
    return means;
  }

  std::optional<ClassScores> class_scores(int64_t output) const override {
    return ClassScores{static_cast<int64_t>(samples_), scores_of(output)};
  }

 private:
  struct Moments {
    double mean = 0;
    // The sum of the squared distances from the mean.
    double spread = 0;
  };
  struct Errors {
    double absolute = 0;
    double squared = 0;
  };

  Scores scores_of(int64_t target) const {
    const auto [absolute, squared] = errors_[target];
    const double spread = moments_[target].spread;
    Scores scores{{"mae", absolute / samples_}, {"rmse", std::sqrt(squared / samples_)}};
    // A constant target scores 1 if it is met exactly, and otherwise 0.
    const double of_constant = squared == 0 ? 1 : 0;
    if (samples_ > 1) scores["r2"] = spread > 0 ? 1 - squared / spread : of_constant;
    return scores;
  }

  double samples_ = 0;
  std::vector<Moments> moments_;
  std::vector<Errors> errors_;
};

int64_t scorer_bytes(const ScorerOptions& options) {
  return options.bytes_of_sums(5 * options.outputs) + 2 * options.batch * options.outputs * int64_t{sizeof(float)};
}

std::string as_text(std::span<const float> values) {
  constexpr size_t kMostShown = 8;
  return fmt::format("{:.6g}{}", fmt::join(values.first(std::min(values.size(), kMostShown)), ", "),
                     values.size() > kMostShown ? ", ..." : "");
}

std::optional<Mistake> mistake(const Sample& statistics, const OutputName& /*name_of*/) {
  return Mistake{as_text(statistics.view<float>("truth")), as_text(statistics.view<float>("predicted"))};
}

}  // namespace

const TaskDef& regress_task() {
  static const TaskDef task{
      .name = "regress",
      .target = fields::kValues,
      .takes_logits = false,
      .losses = {{"mse", {}, mse}, {"l1", {}, l1}, {"huber", {"delta"}, huber}},
      .scores = {{.name = "mae", .is_error = true}, {.name = "rmse", .is_error = true}, {"r2"}},
      .metric = "loss",
      .statistics = statistics,
      .scorer = [](const ScorerOptions& options) -> std::unique_ptr<Scorer> {
        return std::make_unique<ErrorScorer>(options);
      },
      .scorer_bytes = scorer_bytes,
      .mistake = mistake,
      .predict = [](Value outputs) { return outputs; },
      .interpret = [](std::span<const float> /*values*/) { return Answer{.are_probabilities = false}; },
  };
  return task;
}

}  // namespace traind
