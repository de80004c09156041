#pragma once

// From the statistics of validation samples to named scores.

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/collectives/process_group.h"
#include "engine/data/dataset.h"

namespace traind {

struct ScoreDef {
  std::string_view name;
  // An error is better when it is lower. Any other score is at most 1, and better when it is higher.
  bool is_error = false;
  // With fewer outputs than this, the score is always 1, so it is not given.
  int64_t least_outputs = 1;
};

// A score that is undefined for the samples is absent.
using Scores = std::map<std::string, double>;

// For one class, label or target.
struct ClassScores {
  int64_t samples = 0;
  Scores scores;
};

struct ConfusionCell {
  int64_t label = 0;
  int64_t predicted = 0;
  int64_t count = 0;
};

struct JudgedBoxes;

// A wrong answer and the right one, as text.
struct Mistake {
  std::string label;
  std::string predicted;
  // For a detector. Its mistakes are ranked by their sum, and then by their loss.
  std::optional<int32_t> missed_boxes;
  std::optional<int32_t> false_boxes;
  // For a detector: what an example of the mistake draws.
  std::shared_ptr<const JudgedBoxes> boxes;
};

// Gives the name of one of the model's outputs.
using OutputName = std::function<std::string(int64_t)>;

struct ScorerOptions {
  int64_t outputs = 0;
  // Of the whole validation set, and of one rank's batch.
  int64_t samples = 0;
  int64_t batch = 1;
  int ranks = 1;
  // Only a scorer that is alone keeps the confusion matrix.
  bool keeps_confusion = false;
  // The validation set, which outlives the scorer, and how its samples are prepared.
  const Dataset* dataset = nullptr;
  Transform transform;
  // Of the whole validation set.
  int64_t boxes = 0;
  // Those of a graph that has its own loss. Each is a statistic, under score_statistic().
  std::vector<std::string> score_names;

  // What this many sums take, with the copies that an all-reduce makes of them.
  int64_t bytes_of_sums(int64_t count) const { return count * int64_t{sizeof(double)} * (ranks + 3); }
};

// Beside the task's own statistics, a sample has its index in the data set, as one int64_t.
inline constexpr const char* kSampleIndex = "sample_index";

inline std::string score_statistic(std::string_view score) { return "score: " + std::string(score); }

// Scores one pass over a validation set: add for each of this rank's samples, then finish, then any of the rest.
class Scorer {
 public:
  virtual ~Scorer() = default;

  virtual void add(const Sample& statistics) = 0;
  // What the model got wrong in the sample that was added last. Only for a task without a `mistake` of its own.
  virtual std::optional<Mistake> latest_mistake(const OutputName& /*name_of*/) const { return std::nullopt; }
  // Takes in the other ranks' samples. Every rank must call it.
  virtual void finish(const ProcessGroup& group) = 0;

  virtual Scores scores() const = 0;
  // Empty for an output that is not scored, such as the background.
  virtual std::optional<ClassScores> class_scores(int64_t output) const = 0;
  // The cells that are not 0, in no order.
  virtual std::vector<ConfusionCell> confusion() const { return {}; }
};

// How often one class was the truth, the prediction, and both.
struct Agreement {
  double labelled = 0;
  double predicted = 0;
  double agreed = 0;

  bool occurs() const { return labelled + predicted > 0; }
  // 0 for a class that does not occur.
  double f1() const { return occurs() ? 2 * agreed / (labelled + predicted) : 0; }
  // Precision, recall and F1, as far as they are defined.
  ClassScores scores() const {
    ClassScores result{.samples = static_cast<int64_t>(labelled)};
    if (predicted > 0) result.scores["precision"] = agreed / predicted;
    if (labelled > 0) result.scores["recall"] = agreed / labelled;
    if (occurs()) result.scores["f1"] = f1();
    return result;
  }
};

// Adds up structs of doubles over the ranks.
template <typename Sums>
void all_reduce(const ProcessGroup& group, std::span<Sums> sums) {
  static_assert(alignof(Sums) == alignof(double) && sizeof(Sums) % sizeof(double) == 0);
  group.all_reduce({reinterpret_cast<double*>(sums.data()), sums.size_bytes() / sizeof(double)});
}

}  // namespace traind
