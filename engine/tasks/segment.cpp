// Each pixel or voxel has one class, and class 0 is the background.

#include <fmt/format.h>

#include "base/error.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/loss.h"
#include "engine/tasks/task.h"

namespace traind {
namespace {

constexpr std::string_view kDiceLoss = "dice_ce";

Loss dice_loss(Value logits, Value labels, const LossOptions& options, StateTable& state) {
  const Value weights = class_weights(logits.graph(), options, state);
  return {dice_and_cross_entropy(logits, labels, options.label_smoothing, weights, options.has_ignored)};
}

void check_model(const Model& model, int64_t outputs) {
  if (outputs < 2 || outputs > kMaxVoxelClasses) {
    refuse("voxels need from 2 to {} classes, the background included, and model.num_classes is {}", kMaxVoxelClasses,
           outputs);
  }
  refuse_final_sigmoid(model, "export it without that node");
}

std::vector<NamedValue> statistics(Value logits, Value labels, const LossOptions& /*loss*/) {
  return {{"dice", dice_scores(logits, labels)}, {"labelled", label_counts(logits, labels)}};
}

// Calls visit(class, dice, is_labelled) for each foreground class that a sample's mask or its prediction has.
template <typename Visit>
void for_each_scored(const Sample& statistics, Visit visit) {
  const std::span dice = statistics.view<float>("dice");
  const std::span labelled = statistics.view<float>("labelled");
  for (int64_t index = 1; index < std::ssize(dice); ++index) {
    // A class that neither side has comes as 1, and one that was only predicted as 0.
    if (labelled[index] > 0 || dice[index] == 0) visit(index, double{dice[index]}, labelled[index] > 0);
  }
}

// A score is each foreground class's mean over the samples, and then the mean over the classes that the masks have.
class OverlapScorer final : public Scorer {
 public:
  explicit OverlapScorer(const ScorerOptions& options) : classes_(options.outputs) {}

  void add(const Sample& statistics) override {
    for_each_scored(statistics, [&](int64_t index, double dice, bool is_labelled) {
      Sums& sums = classes_[index];
      sums.dice += dice;
      sums.iou += dice / (2 - dice);
      ++sums.scored;
      if (is_labelled) ++sums.labelled;
    });
  }

  void finish(const ProcessGroup& group) override { all_reduce(group, std::span(classes_)); }

  Scores scores() const override {
    Scores totals;
    int count = 0;
    for (const Sums& sums : classes_) {
      if (sums.labelled == 0) continue;
      for (const auto& [name, value] : sums.means()) totals[name] += value;
      ++count;
    }
    for (auto& [name, total] : totals) total /= count;
    return totals;
  }

  std::optional<ClassScores> class_scores(int64_t output) const override {
    if (output == 0) return std::nullopt;
    return ClassScores{static_cast<int64_t>(classes_[output].labelled), classes_[output].means()};
  }

 private:
  struct Sums {
    double dice = 0;
    double iou = 0;
    double scored = 0;
    double labelled = 0;

    Scores means() const { return scored > 0 ? Scores{{"dice", dice / scored}, {"iou", iou / scored}} : Scores(); }
  };

  std::vector<Sums> classes_;
};

int64_t scorer_bytes(const ScorerOptions& options) {
  return options.bytes_of_sums(4 * options.outputs) + 2 * options.batch * options.outputs * int64_t{sizeof(float)};
}

// Names the class that was segmented worst.
std::optional<Mistake> mistake(const Sample& statistics, const OutputName& name_of) {
  std::optional<Mistake> worst;
  double least = 1;
  for_each_scored(statistics, [&](int64_t index, double dice, bool is_labelled) {
    if (dice >= least) return;
    least = dice;
    worst = {is_labelled ? name_of(index) : "no " + name_of(index),
             fmt::format("{}, Dice {:.3f}", name_of(index), dice)};
  });
  return worst;
}

std::vector<SkippedFile> validate_whole(const Subset& cases, const Windows& windows, const VolumeScoring& share,
                                        const LossOptions& loss, const PatchModel& model, const TakeSample& take) {
  VolumeScoring scoring = share;
  scoring.class_weights = loss.class_weights;
  return validate_volumes(cases, windows, scoring, model, [&](CaseScores one) {
    const Sample statistics = Sample().add("dice", std::span(one.dice)).add("labelled", std::span(one.labelled));
    if (loss.name == kDiceLoss) return take(one.index, (one.cross_entropy + one.dice_loss) / 2, 1, statistics);
    take(one.index, one.cross_entropy * one.weight, one.weight, statistics);
  });
}

}  // namespace

const TaskDef& segment_task() {
  static const TaskDef task{
      .name = "segment",
      .target = fields::kMask,
      .has_exclusive_classes = true,
      .may_crop = true,
      .losses = {{kDiceLoss, {"label_smoothing", "class_weights"}, dice_loss}, cross_entropy_loss()},
      .scores = {{"dice"}, {"iou"}},
      .metric = "dice",
      .check_model = check_model,
      .statistics = statistics,
      .scorer = [](const ScorerOptions& options) -> std::unique_ptr<Scorer> {
        return std::make_unique<OverlapScorer>(options);
      },
      .scorer_bytes = scorer_bytes,
      .mistake = mistake,
      .validate_volumes = validate_whole,
      .predict = [](Value logits) { return exp(log_softmax(logits)); },
  };
  return task;
}

}  // namespace traind
