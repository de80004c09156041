// Each sample has one class.

#include <algorithm>

#include "engine/ops/elementwise.h"
#include "engine/ops/loss.h"
#include "engine/tasks/task.h"

namespace traind {
namespace {

constexpr int64_t kTop = 5;

Loss focal_loss(Value logits, Value targets, const LossOptions& options, StateTable& state) {
  const Value weights = class_weights(logits.graph(), options, state);
  const Value rows = softmax_focal_loss(logits, targets, options.gamma, options.label_smoothing, weights);
  return weighted_by_label(rows, logits, targets, weights);
}

void check_model(const Model& model, int64_t /*outputs*/) {
  refuse_final_sigmoid(
      model, R"(export it without that node, or give each sample a row of 0 and 1 and set task to "multilabel")");
}

// scikit-learn's, over the classes that occur. Any other weighs 1.
std::vector<double> balanced_weights(const Subset& train, int64_t outputs) {
  std::vector<double> counts(outputs);
  int32_t label = 0;
  const Sample sample = Sample().add(fields::kLabel, std::span(&label, 1));
  for (int64_t position = 0; position < train.size(); ++position) {
    train.dataset().read_targets(train[position], sample);
    // A label that the model lacks is refused when the set is fed to it.
    if (label < outputs) ++counts[label];
  }
  const auto present = static_cast<double>(outputs - std::ranges::count(counts, 0));
  for (double& count : counts) count = count > 0 ? train.size() / (present * count) : 1;
  return counts;
}

std::vector<NamedValue> statistics(Value logits, Value labels, const LossOptions& /*loss*/) {
  return {{"truth", cast(labels, DType::kF32)}, {"predicted", argmax(logits)}, {"rank", label_rank(logits, labels)}};
}

int64_t index_in(const Sample& statistics, const char* name) {
  return static_cast<int64_t>(statistics.view<float>(name).front());
}

class ClassScorer final : public Scorer {
 public:
  explicit ClassScorer(const ScorerOptions& options)
      : keeps_confusion_(options.keeps_confusion), classes_(options.outputs) {}

  void add(const Sample& statistics) override {
    const int64_t label = index_in(statistics, "truth");
    // Logits that are not numbers have no largest, and their loss fails the validation.
    const int64_t predicted = std::min(index_in(statistics, "predicted"), std::ssize(classes_) - 1);
    ++classes_[label].labelled;
    ++classes_[predicted].predicted;
    if (predicted == label) ++classes_[label].agreed;
    if (statistics.view<float>("rank").front() < kTop) ++in_top_;
    if (keeps_confusion_) ++confusion_[{label, predicted}];
  }

  void finish(const ProcessGroup& group) override {
    all_reduce(group, std::span(classes_));
    all_reduce(group, std::span(&in_top_, 1));
  }

  // As in scikit-learn, macro_f1 is the mean over the classes that are the truth or the prediction of some sample.
  Scores scores() const override {
    double samples = 0;
    double right = 0;
    double f1 = 0;
    for (const Agreement& one : classes_) {
      samples += one.labelled;
      right += one.agreed;
      f1 += one.f1();
    }
    Scores scores{{"top1", right / samples}, {"macro_f1", f1 / std::ranges::count_if(classes_, &Agreement::occurs)}};
    if (std::ssize(classes_) > kTop) scores["top5"] = in_top_ / samples;
    return scores;
  }

  std::optional<ClassScores> class_scores(int64_t output) const override { return classes_[output].scores(); }

  std::vector<ConfusionCell> confusion() const override {
    std::vector<ConfusionCell> cells;
    cells.reserve(confusion_.size());
    for (const auto& [cell, count] : confusion_) cells.push_back({cell.first, cell.second, count});
    return cells;
  }

 private:
  bool keeps_confusion_;
  std::vector<Agreement> classes_;
  double in_top_ = 0;
  std::map<std::pair<int64_t, int64_t>, int64_t> confusion_;
};

int64_t scorer_bytes(const ScorerOptions& options) {
  constexpr int64_t kPerCell = 96;  // A node of the map, and its copy in the list.
  const int64_t cells = options.keeps_confusion ? std::min(options.samples, options.outputs * options.outputs) : 0;
  return options.bytes_of_sums(3 * options.outputs) + cells * kPerCell;
}

std::optional<Mistake> mistake(const Sample& statistics, const OutputName& name_of) {
  const int64_t label = index_in(statistics, "truth");
  const int64_t predicted = index_in(statistics, "predicted");
  return label == predicted ? std::nullopt : std::optional(Mistake{name_of(label), name_of(predicted)});
}

Answer interpret(std::span<const float> probabilities) {
  return {.label = std::ranges::max_element(probabilities) - probabilities.begin()};
}

}  // namespace

const TaskDef& classify_task() {
  static const TaskDef task{
      .name = "classify",
      .target = fields::kLabel,
      .has_exclusive_classes = true,
      .may_crop = true,
      .losses = {cross_entropy_loss(), {"focal", {"gamma", "label_smoothing", "class_weights"}, focal_loss}},
      .scores = {{"top1"}, {.name = "top5", .least_outputs = kTop + 1}, {"macro_f1"}},
      .metric = "top1",
      .check_model = check_model,
      .balanced_weights = balanced_weights,
      .statistics = statistics,
      .scorer = [](const ScorerOptions& options) -> std::unique_ptr<Scorer> {
        return std::make_unique<ClassScorer>(options);
      },
      .scorer_bytes = scorer_bytes,
      .mistake = mistake,
      .predict = [](Value logits) { return exp(log_softmax(logits)); },
      .interpret = interpret,
  };
  return task;
}

}  // namespace traind
