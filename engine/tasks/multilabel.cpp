// Each sample has any number of labels, and each label has a probability of its own.

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>

#include "base/error.h"
#include "engine/ops/elementwise.h"
#include "engine/ops/loss.h"
#include "engine/tasks/task.h"
#include "engine/tensor/arithmetic.h"

namespace traind {
namespace {

bool is_on(float probability) { return probability > 0.5F; }

Loss bce(Value logits, Value tags, const LossOptions& options, StateTable& state) {
  return {binary_cross_entropy(logits, tags, 0, class_weights(logits.graph(), options, state))};
}

Loss focal(Value logits, Value tags, const LossOptions& options, StateTable& state) {
  return {binary_cross_entropy(logits, tags, options.gamma, class_weights(logits.graph(), options, state))};
}

void check_model(const Model& model, int64_t /*outputs*/) {
  if (model.imported.final_softmax.empty()) return;
  refuse("{} ends in a {}, which lets a sample have only one label; export it with a Sigmoid there, or with neither",
         model.name, model.imported.final_softmax);
}

// A label's positives weigh as much together as its negatives. A label that has only one of the two weighs 1.
std::vector<double> balanced_weights(const Subset& train, int64_t outputs) {
  std::vector<double> positives(outputs);
  std::vector<float> tags(outputs);
  const Sample sample = Sample().add(fields::kTags, std::span(tags));
  for (int64_t position = 0; position < train.size(); ++position) {
    train.dataset().read_targets(train[position], sample);
    std::ranges::transform(positives, tags, positives.begin(), std::plus());
  }
  const auto samples = static_cast<double>(train.size());
  for (double& count : positives) count = count > 0 && count < samples ? (samples - count) / count : 1;
  return positives;
}

std::vector<NamedValue> statistics(Value logits, Value tags, const LossOptions& /*loss*/) {
  return {{"truth", tags}, {"probabilities", sigmoid(logits)}};
}

// One sample's result for one label: the bits of the probability, which sort as it does, and then the truth.
using Vote = uint32_t;

Vote vote_of(float probability, float truth) { return std::bit_cast<Vote>(probability) << 1 | (is_on(truth) ? 1 : 0); }
float probability_of(Vote vote) { return std::bit_cast<float>(vote >> 1); }
bool is_true(Vote vote) { return (vote & 1) != 0; }

struct LabelScores {
  Agreement agreement;
  double average_precision = 0;
};

// As in scikit-learn, samples with the same probability pass the threshold together, and a label that no sample has
// scores 0.
LabelScores score_label(std::span<Vote> votes) {
  std::ranges::sort(votes, std::greater());
  LabelScores scores;
  Agreement& counts = scores.agreement;
  double found_before = 0;
  for (size_t index = 0; index < votes.size(); ++index) {
    const float probability = probability_of(votes[index]);
    counts.labelled += is_true(votes[index]) ? 1 : 0;
    if (index + 1 < votes.size() && probability_of(votes[index + 1]) == probability) continue;
    const auto passed = static_cast<double>(index + 1);
    scores.average_precision += (counts.labelled - found_before) * counts.labelled / passed;
    found_before = counts.labelled;
    if (is_on(probability)) counts = {.labelled = counts.labelled, .predicted = passed, .agreed = counts.labelled};
  }
  if (counts.labelled > 0) scores.average_precision /= counts.labelled;
  return scores;
}

// The most samples that one rank validates.
int64_t share_of(const ScorerOptions& options) {
  return std::min(options.samples, round_up(options.samples, options.batch * options.ranks) / options.ranks);
}

// How many labels' votes the ranks exchange at a time.
int64_t labels_per_exchange(const ScorerOptions& options) {
  constexpr int64_t kVotes = 1 << 16;
  return std::clamp<int64_t>(kVotes / std::max<int64_t>(options.samples, 1), 1, options.outputs);
}

class TagScorer final : public Scorer {
 public:
  explicit TagScorer(const ScorerOptions& options)
      : options_(options), room_(share_of(options)), votes_(options.outputs * room_), labels_(options.outputs) {}

  void add(const Sample& statistics) override {
    if (samples_ == room_) fail(ErrorCode::kInternal, "a rank validates more than its {} samples", room_);
    const std::span truth = statistics.view<float>("truth");
    const std::span probabilities = statistics.view<float>("probabilities");
    for (int64_t label = 0; label < options_.outputs; ++label) {
      votes_[label * room_ + samples_] = vote_of(probabilities[label], truth[label]);
    }
    ++samples_;
  }

  void finish(const ProcessGroup& group) override {
    const int64_t step = labels_per_exchange(options_);
    std::vector<Vote> votes(options_.samples);
    for (int64_t first = 0; first < options_.outputs; first += step) {
      const int64_t count = std::min(step, options_.outputs - first);
      const std::vector<std::string> all = group.all_gather(own_votes(first, count));
      for (int64_t label = 0; label < count; ++label) {
        size_t filled = 0;
        for (const std::string& one : all) {
          const size_t bytes = one.size() / count;
          std::memcpy(votes.data() + filled, one.data() + label * bytes, bytes);
          filled += bytes / sizeof(Vote);
        }
        labels_[first + label] = score_label(std::span(votes).first(filled));
      }
    }
  }

  Scores scores() const override {
    double precision = 0;
    double f1 = 0;
    for (const LabelScores& label : labels_) {
      precision += label.average_precision;
      f1 += label.agreement.f1();
    }
    return {{"map", precision / options_.outputs}, {"macro_f1", f1 / options_.outputs}};
  }

  std::optional<ClassScores> class_scores(int64_t output) const override {
    const LabelScores& label = labels_[output];
    ClassScores result = label.agreement.scores();
    result.scores["ap"] = label.average_precision;
    result.scores["f1"] = label.agreement.f1();
    return result;
  }

 private:
  // This rank's votes for some labels, one label after another.
  std::string own_votes(int64_t first, int64_t count) const {
    std::string bytes;
    bytes.reserve(count * samples_ * sizeof(Vote));
    for (int64_t label = first; label < first + count; ++label) {
      bytes.append(reinterpret_cast<const char*>(votes_.data() + label * room_), samples_ * sizeof(Vote));
    }
    return bytes;
  }

  ScorerOptions options_;
  int64_t room_;
  int64_t samples_ = 0;
  // By label, and then by sample.
  std::vector<Vote> votes_;
  std::vector<LabelScores> labels_;
};

int64_t scorer_bytes(const ScorerOptions& options) {
  // An all-gather holds two copies of every rank's part, and two more of this rank's.
  const int64_t exchanged = 2 * (options.ranks + 1) * labels_per_exchange(options) * share_of(options);
  const int64_t votes = options.outputs * share_of(options) + exchanged + options.samples;
  return votes * int64_t{sizeof(Vote)} + options.outputs * int64_t{sizeof(LabelScores)} +
         2 * options.batch * options.outputs * int64_t{sizeof(float)};
}

std::string as_text(std::span<const float> probabilities, const OutputName& name_of) {
  constexpr size_t kMostBytes = 256;
  std::string text;
  for (int64_t label = 0; label < std::ssize(probabilities) && text.size() < kMostBytes; ++label) {
    if (is_on(probabilities[label])) text += (text.empty() ? "" : ", ") + name_of(label);
  }
  return text.empty() ? "(none)" : text;
}

std::optional<Mistake> mistake(const Sample& statistics, const OutputName& name_of) {
  const std::span truth = statistics.view<float>("truth");
  const std::span probabilities = statistics.view<float>("probabilities");
  if (std::ranges::equal(truth, probabilities, {}, is_on, is_on)) return std::nullopt;
  return Mistake{as_text(truth, name_of), as_text(probabilities, name_of)};
}

Answer interpret(std::span<const float> probabilities) {
  Answer answer;
  for (int64_t label = 0; label < std::ssize(probabilities); ++label) {
    if (is_on(probabilities[label])) answer.labels.push_back(label);
  }
  return answer;
}

}  // namespace

const TaskDef& multilabel_task() {
  static const TaskDef task{
      .name = "multilabel",
      .target = fields::kTags,
      .losses = {{"bce", {"class_weights"}, bce}, {"focal", {"gamma", "class_weights"}, focal}},
      .scores = {{"map"}, {"macro_f1"}},
      .metric = "map",
      .check_model = check_model,
      .balanced_weights = balanced_weights,
      .statistics = statistics,
      .scorer = [](const ScorerOptions& options) -> std::unique_ptr<Scorer> {
        return std::make_unique<TagScorer>(options);
      },
      .scorer_bytes = scorer_bytes,
      .mistake = mistake,
      .predict = sigmoid,
      .interpret = interpret,
  };
  return task;
}

}  // namespace traind
