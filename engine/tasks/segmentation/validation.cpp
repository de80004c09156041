#include <algorithm>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "engine/data/volumes/volume_set.h"
#include "engine/tasks/segmentation/gallery.h"
#include "engine/tasks/segmentation/inference.h"
#include "engine/tasks/segmentation/sliding_windows.h"

namespace traind {
namespace {

constexpr double kDiceSmoothing = 1e-6;

// The sums over one case from which its scores follow.
class CaseScore {
 public:
  CaseScore(int64_t classes, std::span<const float> weights) : classes_(classes), weights_(weights) {}

  void add(std::span<const float> probabilities, std::span<const float> labels) {
    const size_t count = classes_.size();
    for (size_t voxel = 0; voxel < labels.size(); ++voxel) {
      const std::span p = probabilities.subspan(voxel * count, count);
      const auto label = static_cast<size_t>(labels[voxel]);
      if (label >= count) continue;  // It is ignored.
      ++voxels_;
      const size_t predicted = std::ranges::max_element(p) - p.begin();
      ++classes_[label].labelled;
      ++classes_[predicted].predicted;
      classes_[label].agreed += predicted == label;
      classes_[label].soft_agreed += p[label];
      const double weight = weights_.empty() ? 1 : weights_[label];
      weight_ += weight;
      cross_entropy_ -= weight * std::log(std::max(p[label], std::numeric_limits<float>::min()));
      for (size_t k = 0; k < count; ++k) classes_[k].soft_predicted += p[k];
    }
  }

  CaseScores scores(int64_t index) const {
    CaseScores scores{.index = index,
                      .cross_entropy = weight_ > 0 ? cross_entropy_ / weight_ : 0,
                      .weight = weight_ / std::max<int64_t>(voxels_, 1)};
    const int64_t count = std::ssize(classes_);
    for (int64_t k = 0; k < count; ++k) {
      const Sums& c = classes_[k];
      const double soft = (2 * c.soft_agreed + kDiceSmoothing) / (c.soft_predicted + c.labelled + kDiceSmoothing);
      if (k > 0) scores.dice_loss += (1 - soft) / (count - 1);
      const int64_t either = c.labelled + c.predicted;
      scores.dice.push_back(either > 0 ? 2.0 * c.agreed / either : 1);
      scores.labelled.push_back(c.labelled);
    }
    return scores;
  }

 private:
  struct Sums {
    int64_t labelled = 0;
    int64_t predicted = 0;
    int64_t agreed = 0;
    double soft_predicted = 0;
    double soft_agreed = 0;
  };

  std::vector<Sums> classes_;
  std::span<const float> weights_;
  double cross_entropy_ = 0;
  double weight_ = 0;
  int64_t voxels_ = 0;
};

const VolumeSet& set_of(const Subset& cases) { return dynamic_cast<const VolumeSet&>(cases.dataset()); }

std::vector<VolumeLayout> label_layouts(const Subset& cases) {
  std::vector<VolumeLayout> layouts(cases.size());
  for (int64_t i = 0; i < cases.size(); ++i) layouts[i] = set_of(cases).label_layout(cases[i]);
  return layouts;
}

int64_t largest_plane(std::span<const VolumeLayout> layouts) {
  int64_t voxels = 0;
  for (const VolumeLayout& layout : layouts) voxels = std::max(voxels, layout.plane_voxels());
  return voxels;
}

// Only a refusal is the case's fault. A device's error must keep its type.
PatchModel naming_case(const PatchModel& model, std::string name) {
  return [&model, name = std::move(name)](std::span<const float> patches, std::span<float> probabilities) {
    try {
      model(patches, probabilities);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kInvalidArgument) throw;
      refuse("the validation sample {:?}: {}", name, error.what());
    }
  };
}

}  // namespace

std::vector<SkippedFile> validate_volumes(const Subset& cases, const Windows& windows, const VolumeScoring& scoring,
                                          const PatchModel& model, const std::function<void(CaseScores)>& take) {
  const VolumeSet& set = set_of(cases);
  if (set.info().schema.image().shape.back() != windows.channels || set.info().outputs > windows.classes) {
    refuse("the volumes have {} channels and {} classes, and the model has {} and {}",
           set.info().schema.image().shape.back(), set.info().outputs, windows.channels, windows.classes);
  }
  const std::vector<VolumeLayout> layouts = label_layouts(cases);
  SlidingWindows sliding(windows, layouts, set.options().cache.volumes());
  std::vector<float> label_plane(largest_plane(layouts));
  std::vector<SkippedFile> skipped;
  for (int64_t i = scoring.rank; i < cases.size(); i += scoring.ranks) {
    if (auto damage = set.check(cases[i])) {
      skipped.push_back(std::move(*damage));
      continue;
    }
    PreparedCase source = set.open(cases[i]);
    const std::span labels = std::span(label_plane).first(layouts[i].plane_voxels());
    CaseScore score(windows.classes, scoring.class_weights);
    if (scoring.gallery != nullptr) scoring.gallery->begin(cases[i]);
    sliding.run(source.image, layouts[i], naming_case(model, set.name(cases[i])), [&](std::span<float> probabilities) {
      source.labels.read_next(labels);
      score.add(probabilities, labels);
      if (scoring.gallery != nullptr) scoring.gallery->add(probabilities);
    });
    if (scoring.gallery != nullptr) scoring.gallery->finish(score.scores(cases[i]));
    take(score.scores(cases[i]));
  }
  return skipped;
}

int64_t volume_validation_bytes(const Subset& cases, const Windows& windows) {
  const std::vector<VolumeLayout> layouts = label_layouts(cases);
  return SlidingWindows::bytes(windows, layouts) + largest_plane(layouts) * int64_t{sizeof(float)} +
         cases.size() * int64_t{sizeof(VolumeLayout)} + VolumeFile::kBytes;
}

}  // namespace traind
