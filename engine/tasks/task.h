#pragma once

// What a model learns is one TaskDef, in a file of its own beside this one.

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/data/dataset.h"
#include "engine/models/model.h"
#include "engine/tasks/loss.h"
#include "engine/tasks/scorer.h"
#include "engine/tasks/segmentation/inference.h"

namespace traind {

struct NamedValue {
  const char* name;
  Value value;
};

// What one sample's predictions mean.
struct Answer {
  // Otherwise they are values in the targets' units.
  bool are_probabilities = true;
  // The likeliest class, where a sample has one.
  std::optional<int64_t> label;
  // Those that the sample is taken to have, where it may have several.
  std::vector<int64_t> labels;
};

// Takes one validation sample: its index in the data set, its loss and that loss's weight, and its statistics.
using TakeSample = std::function<void(int64_t index, double loss, double weight, const Sample& statistics)>;

struct TaskDef {
  std::string_view name;
  // The field of a data set that it learns. A job's default task is the one whose field the data has. Empty if the
  // graph computes its own loss.
  std::string_view target;
  // Whether the outputs are classes of which a sample, or a pixel, has exactly one. The model may then have more of
  // them than the data, and a graph's single output can tell two apart.
  bool has_exclusive_classes = false;
  // Whether the loss takes logits, so that a graph's final softmax or sigmoid is left out.
  bool takes_logits = true;
  // Whether a sample's target still holds for a part of its image, so that default augmentation may crop.
  bool may_crop = false;

  // The first is the default.
  std::vector<LossDef> losses;
  std::vector<ScoreDef> scores;
  // The default of validation.metric: "loss" or a score.
  std::string_view metric;

  // Refuses a model of `outputs` outputs that cannot learn this task. May be null.
  void (*check_model)(const Model& model, int64_t outputs) = nullptr;

  // The class weights that even out how often the classes occur in `train`. Null if the task cannot count them.
  std::vector<double> (*balanced_weights)(const Subset& train, int64_t outputs) = nullptr;

  // What validation reads back for each sample, as f32 with a leading batch axis.
  std::vector<NamedValue> (*statistics)(Value outputs, Value targets, const LossOptions& loss) = nullptr;
  // The scorer that adds those up, and the most host memory that it and a batch's statistics take.
  std::unique_ptr<Scorer> (*scorer)(const ScorerOptions& options) = nullptr;
  int64_t (*scorer_bytes)(const ScorerOptions& options) = nullptr;
  // Tells from a sample's statistics whether the model got it wrong. Null if the scorer tells that.
  std::optional<Mistake> (*mistake)(const Sample& statistics, const OutputName& name_of) = nullptr;
  // Validates volumes whole, through sliding windows, and gives the files that it skipped. Null if the task has no
  // masks.
  std::vector<SkippedFile> (*validate_volumes)(const Subset& cases, const Windows& windows, const VolumeScoring& share,
                                               const LossOptions& loss, const PatchModel& model,
                                               const TakeSample& take) = nullptr;

  // Turns the model's outputs into predictions of the same shape.
  Value (*predict)(Value outputs) = nullptr;
  // Reads one sample's predictions. Null if they are a mask or boxes.
  Answer (*interpret)(std::span<const float> predictions) = nullptr;

  // Such a task has the scores that its graph gives, and of the functions above only those of a scorer.
  bool has_own_loss() const { return target.empty(); }
  bool has_masks() const { return target == fields::kMask; }
  bool has_boxes() const { return target == fields::kBoxes; }
  // Whether its outputs are numbers in the targets' own units, which a job may standardise.
  bool has_values() const { return target == fields::kValues; }
  // Null if it has no such loss or score.
  const LossDef* find_loss(std::string_view loss) const;
  const ScoreDef* find_score(std::string_view score) const;
};

// In the order of the list in CMakeLists.txt.
std::span<const TaskDef* const> all_tasks();

// Refuses an unknown name.
const TaskDef& find_task(std::string_view name);

// The tasks that `model` can learn, narrowed to the one called `task` and to those that have `loss`, as far as these
// are not empty. Refuses a combination that leaves none.
std::vector<const TaskDef*> possible_tasks(const Model& model, std::string_view task = {}, std::string_view loss = {});

// For a check_model: refuses a graph that gives each class a probability of its own.
void refuse_final_sigmoid(const Model& model, std::string_view remedy);

}  // namespace traind
