#include "engine/data/npy_targets.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "base/error.h"

namespace traind {
namespace {

// Classes that no sample has are an accident up to this many, or up to this share. Class 0 may always be missing.
constexpr int64_t kFewAbsent = 3;
constexpr double kSmallShareAbsent = 0.1;
// So few whole numbers could be classes however far apart they lie, as the digits 3 and 8 do.
constexpr int64_t kFewValues = 16;

// A float holds every label below kMaxClasses exactly.
bool is_label(float value) { return value >= 0 && value < kMaxClasses && value == std::floor(value); }

bool is_flag(float value) { return value == 0 || value == 1; }

// What a column of whole numbers holds.
class Tally {
 public:
  void add(float value) {
    least_ = std::min(least_, value);
    most_ = std::max(most_, value);
    if (!is_label(value)) return;
    const auto label = static_cast<size_t>(value);
    if (label >= seen_.size()) seen_.resize(label + 1);
    labels_ += seen_[label] ? 0 : 1;
    seen_[label] = true;
  }

  float least() const { return least_; }
  float most() const { return most_; }
  bool are_labels() const { return is_label(least_) && is_label(most_); }
  // These two are for labels.
  int64_t distinct() const { return labels_; }
  bool are_sparse() const {
    const int64_t absent = std::ssize(seen_) - labels_ - (seen_[0] ? 0 : 1);
    // Classes count from 0 or 1, so a range that starts later is suspect however full it is.
    return least_ > 1 + kFewAbsent || (absent > kFewAbsent && absent > kSmallShareAbsent * seen_.size());
  }

 private:
  float least_ = std::numeric_limits<float>::infinity();
  float most_ = -least_;
  std::vector<bool> seen_;
  int64_t labels_ = 0;
};

}  // namespace

// Gives `visit` the values in runs, each with its position, for as long as it returns true.
template <typename Visit>
bool NpyTargets::all_runs(int64_t first, int64_t count, const Visit& visit) const {
  std::array<float, 4096> values;
  for (const int64_t end = first + count; first < end; first += std::ssize(values)) {
    const std::span run = std::span(values).first(std::min(std::ssize(values), end - first));
    array_.read(first, std::ssize(run), run.data());
    if (!visit(run, first)) return false;
  }
  return true;
}

NpyTargets::NpyTargets(File file, const ScanRequest& request, int64_t samples, const Shape& input)
    : array_(std::move(file)), per_sample_(array_.shape().count() / array_.shape()[0]) {
  const Shape& shape = array_.shape();
  if (array_.fortran_order()) {
    refuse("{} is in Fortran order; save numpy.ascontiguousarray(array) instead", array_.name());
  }
  if (shape[0] != samples) refuse("x.npy has {} samples, and {} has {}", samples, array_.name(), shape[0]);
  const Shape voxels(std::span(input.begin(), input.end() - 1));
  if (shape.rank() <= 2) {
    kind_ = per_sample_ == 1 ? kind_of_column(request) : kind_of_rows(request);
    if (request.target == fields::kTags) check_tags();
  } else if (per_sample_ == voxels.count() && shape.rank() > voxels.rank() &&
             (std::equal(voxels.begin(), voxels.end(), shape.end() - voxels.rank()) ||
              std::equal(voxels.begin(), voxels.end(), shape.begin() + 1))) {
    kind_ = Kind::kMask;  // It may keep an axis of one channel.
  } else {
    refuse("{} has the shape {}; labels need the shape N, or {} for each sample, and targets N or N,K", array_.name(),
           to_string(shape), to_string(voxels));
  }
  if (kind_ == Kind::kMask) scan_masks(request);
  if (kind_ == Kind::kClass || kind_ == Kind::kOneHot) count_classes();
}

void NpyTargets::describe(const TensorType& image, DatasetInfo& info) const {
  if (kind_ == Kind::kValues || kind_ == Kind::kTags) {
    info.schema = labelled_image(image, kind_ == Kind::kTags ? fields::kTags : fields::kValues, per_sample_);
    info.outputs = per_sample_;
  } else if (kind_ == Kind::kMask) {
    info.schema = labelled_image(image, fields::kMask);
    info.outputs = std::ssize(label_values_);
    info.label_values = label_values_;
    for (const int32_t value : label_values_) info.classes.push_back(std::to_string(value));
  } else {
    info.schema = labelled_image(image);
    info.outputs = classes_;
  }
}

NpyTargets::Kind NpyTargets::kind_of_column(const ScanRequest& request) const {
  if (request.target == fields::kValues) return Kind::kValues;
  if (request.target == fields::kTags) return Kind::kTags;
  if (request.target == fields::kLabel || request.outputs > 1) return Kind::kClass;
  const int64_t samples = array_.shape()[0];
  Tally tally;
  const bool are_whole = all_runs(0, samples, [&](std::span<float> run, int64_t /*first*/) {
    for (const float value : run) tally.add(value);
    return std::ranges::all_of(run, [](float value) { return value == std::floor(value); });
  });
  // One output can tell two classes apart, and no more.
  if (!are_whole || (request.outputs == 1 && (tally.least() < -1 || tally.most() > 1))) return Kind::kValues;

  if (array_.is_float()) {
    const bool repeat = tally.distinct() >= 2 && 2 * tally.distinct() <= samples;
    const bool are_signs = tally.least() == -1 && tally.most() == 1;
    const bool could_be_classes =
        tally.are_labels() && repeat && (tally.distinct() <= kFewValues || !tally.are_sparse());
    if (!are_signs && !could_be_classes) return Kind::kValues;
    refuse(
        "{} holds floats that are all whole numbers from {:.0f} to {:.0f}, so they could be classes or values to "
        "regress; set task to \"classify\" for classes, which count from 0, or to \"regress\" for values (or set "
        "loss.name to \"cross_entropy\" or \"mse\")",
        array_.name(), tally.least(), tally.most());
  }
  if (tally.are_labels() && tally.are_sparse()) {
    refuse(
        "{0} holds {1} different integers from {2:.0f} to {3:.0f}, so they could be values to regress, or {4:.0f} "
        "classes of which some never occur; set task to \"regress\" (or loss.name to \"mse\") for values, or "
        "model.num_classes to {4:.0f} for classes",
        array_.name(), tally.distinct(), tally.least(), tally.most(), tally.most() + 1);
  }
  return Kind::kClass;
}

NpyTargets::Kind NpyTargets::kind_of_rows(const ScanRequest& request) const {
  if (request.target == fields::kValues) return Kind::kValues;
  if (request.target == fields::kTags) return Kind::kTags;
  if (request.target == fields::kLabel) return Kind::kOneHot;
  bool is_one_hot = true;
  float marked = 0;
  const bool are_flags = all_runs(0, array_.shape().count(), [&](std::span<float> run, int64_t position) {
    for (const float value : run) {
      marked += value;
      if (++position % per_sample_ == 0) is_one_hot = std::exchange(marked, 0) == 1 && is_one_hot;
    }
    return std::ranges::all_of(run, is_flag);
  });
  if (!are_flags) return Kind::kValues;
  if (!is_one_hot) return Kind::kTags;
  refuse(
      "each row of {} has a single 1, so it could mark the sample's one class, its labels, or values to regress; set "
      "task to \"classify\", \"multilabel\" or \"regress\" (or loss.name to \"cross_entropy\", \"bce\" or \"mse\")",
      array_.name());
}

void NpyTargets::check_tags() const {
  all_runs(0, array_.shape().count(), [&](std::span<float> run, int64_t first) {
    const auto other = std::ranges::find_if_not(run, is_flag);
    if (other == run.end()) return true;
    refuse(R"(row {} of {} holds {}, and several labels need a column of 0 and 1 for each; for one class a sample, )"
           R"(set task to "classify", and for values to "regress")",
           (first + (other - run.begin())) / per_sample_, array_.name(), *other);
  });
}

void NpyTargets::scan_masks(const ScanRequest& request) {
  FoundLabels found;
  all_runs(0, array_.shape().count(), [&, name = array_.name()](std::span<float> run, int64_t /*first*/) {
    found.add(run, name);
    return true;
  });
  label_values_ = request.label_values;
  if (label_values_.empty()) label_values_ = choose_label_values(found.values(), request.outputs, array_.name());
  require_known(found.values(), label_values_, array_.name());
}

void NpyTargets::count_classes() {
  if (kind_ == Kind::kOneHot) {
    for (int64_t index = 0; index < array_.shape()[0]; ++index) class_of(index);
    classes_ = per_sample_;
    return;
  }
  int32_t largest = 0;
  all_runs(0, array_.shape()[0], [&](std::span<float> run, int64_t first) {
    for (const float label : run) largest = std::max(largest, checked_class(label, first++));
    return true;
  });
  classes_ = largest + 1;
}

int32_t NpyTargets::checked_class(float label, int64_t index) const {
  if (is_label(label) && label < classes_) return static_cast<int32_t>(label);
  refuse(
      R"({} gives sample {} the label {}, and a class is a whole number in the range 0 to {}; for values to regress, )"
      R"(set task to "regress" (or loss.name to "mse"))",
      array_.name(), index, label, classes_ - 1);
}

int32_t NpyTargets::class_of(int64_t index) const {
  if (kind_ == Kind::kClass) {
    float label = 0;
    array_.read(index, 1, &label);
    return checked_class(label, index);
  }
  if (kind_ != Kind::kOneHot) return 0;
  int64_t marked = -1;
  const bool is_one_hot = all_runs(index * per_sample_, per_sample_, [&](std::span<float> run, int64_t first) {
    for (int64_t i = 0; i < std::ssize(run); ++i) {
      if (run[i] == 0) continue;
      if (run[i] != 1 || marked >= 0) return false;
      marked = (first + i) % per_sample_;
    }
    return true;
  });
  if (is_one_hot && marked >= 0) return checked_class(marked, index);
  refuse(R"(row {} of {} does not mark one class with a 1 and the rest with 0; set task to "multilabel" for )"
         R"(several labels, or to "regress" (or loss.name to "mse") for values)",
         index, array_.name());
}

void NpyTargets::read(int64_t index, const Sample& sample) const {
  if (kind_ == Kind::kValues || kind_ == Kind::kTags) {
    const std::span row = sample.view<float>(kind_ == Kind::kTags ? fields::kTags : fields::kValues);
    return array_.read(index * per_sample_, per_sample_, row.data());
  }
  if (kind_ != Kind::kMask) return store_label(class_of(index), sample);
  uint8_t* next = sample.view<uint8_t>(fields::kMask).data();
  all_runs(index * per_sample_, per_sample_, [&](std::span<float> run, int64_t /*first*/) {
    labels_to_classes(run, label_values_, array_.file().path().native());
    for (const float label : run) *next++ = static_cast<uint8_t>(label);
    return true;
  });
}

}  // namespace traind
