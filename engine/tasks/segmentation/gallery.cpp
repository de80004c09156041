#include "engine/tasks/segmentation/gallery.h"

#include <algorithm>

#include "engine/data/volumes/prepared_case.h"
#include "engine/tasks/segmentation/prediction.h"

namespace traind {
namespace {

constexpr int64_t kSpreadCases = 3;
constexpr int64_t kSide = 320;
constexpr std::array kQualities{92, 80, 50, 20};

std::optional<double> mean_dice(const CaseScores& scores) {
  double sum = 0;
  int count = 0;
  for (size_t index = 1; index < scores.dice.size(); ++index) {
    if (scores.labelled[index] == 0 && scores.dice[index] > 0) continue;
    sum += scores.dice[index];
    ++count;
  }
  return count > 0 ? std::optional(sum / count) : std::nullopt;
}

// A case without foreground shows the least, and so comes last.
double rank_of(const Gallery::Case& one) { return one.dice.value_or(2); }

}  // namespace

std::string Gallery::small_jpeg(const Picture& picture) {
  std::string jpeg;
  for (const int quality : kQualities) {
    jpeg = encode_jpeg(picture, quality);
    if (std::ssize(jpeg) <= kMostImageBytes / (2 * kCases)) break;
  }
  return jpeg;
}

Gallery::Gallery(const Subset& cases) : set_(dynamic_cast<const VolumeSet&>(cases.dataset())) {
  for (int64_t i = 0; i < kSpreadCases && cases.size() > 0; ++i) {
    spread_.push_back(cases[(2 * i + 1) * cases.size() / (2 * kSpreadCases)]);
  }
}

int64_t Gallery::bytes(const Subset& cases) {
  const auto& set = dynamic_cast<const VolumeSet&>(cases.dataset());
  int64_t most = 0;
  for (int64_t i = 0; i < cases.size(); ++i) {
    const VolumeLayout layout = set.label_layout(cases[i]);
    most = std::max(most, comparison_bytes(layout, kSide) + layout.plane_voxels() * int64_t{sizeof(float)});
  }
  return most + VolumeFile::kBytes + kMostImageBytes;
}

void Gallery::begin(int64_t index) {
  const VolumeLayout layout = set_.label_layout(index);
  predicted_.emplace(layout, set_.options().cache.volumes());
  plane_ = std::vector<float>(layout.plane_voxels());
}

void Gallery::add(std::span<const float> probabilities) {
  choose_classes(probabilities, plane_);
  predicted_.value().add(plane_);
}

void Gallery::finish(const CaseScores& scores) {
  const Case latest{scores.index, mean_dice(scores)};
  cases_.insert(std::ranges::upper_bound(cases_, rank_of(latest), {}, rank_of), latest);
  int64_t others = 0;
  const auto is_spare = [&](const Case& one) {
    return std::ranges::count(spread_, one.index) == 0 && ++others > kCases - kSpreadCases;
  };
  if (const auto spare = std::ranges::find_if(cases_, is_spare); spare != cases_.end()) cases_.erase(spare);
  if (const auto kept = std::ranges::find(cases_, latest.index, &Case::index); kept != cases_.end()) draw(*kept);
  predicted_.reset();
  plane_ = std::vector<float>();
}

void Gallery::draw(Case& one) const {
  const PreparedCase source = set_.open(one.index);
  const SlicePlacement placement{set_.stored_grid(one.index).value(), set_.orientation()};
  const auto [truth, predicted] = draw_comparison(source.image.unscaled(), source.labels, predicted_.value().volume(),
                                                  placement, set_.info().has_ignored, kSide);
  one.truth = small_jpeg(truth);
  one.predicted = small_jpeg(predicted);
}

}  // namespace traind
