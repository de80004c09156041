#include "engine/data/masks/strays.h"

#include <algorithm>
#include <functional>
#include <map>

#include "engine/data/dataset.h"

namespace traind {
namespace {

// Up to here, values count classes, so that neighbours such as 3 and 4 are nothing strange.
constexpr Label kLeastOfShades = 64;
// Two shades as close as this look the same to whoever paints a mask.
constexpr int32_t kAlike = 3;
// Fewer pixels than this are no object, if they are thin or their shade is like another.
constexpr int64_t kSpeckPixels = 20;
constexpr int64_t kBlotPixels = 64;
constexpr int64_t kMostThinLabels = 16;
constexpr int64_t kMostShadesWithTwins = 8;
constexpr int64_t kMostPeaksToTry = 1024;

bool has(const Census& mask, Label label) {
  return std::ranges::binary_search(mask.counts, label, {}, &LabelCount::label);
}

// What programs save for "true".
bool is_truth(Label label) { return label == 1 || label == UINT8_MAX || label == kMaxLabelValue; }

// Whether the labels are the numbers of classes, perhaps beside a white that stands for a void. Where white is
// all that fills an area, it is the foreground.
bool are_numbers(std::span<const LabelCount> totals) {
  const int64_t bound = std::max<int64_t>(kLeastOfShades, 2 * std::ssize(totals));
  const auto fills = [](const LabelCount& one) { return one.label != 0 && !one.is_thin(); };
  const auto fills_with_number = [&](const LabelCount& one) { return fills(one) && one.label < bound; };
  if (std::ranges::any_of(totals, fills) && std::ranges::none_of(totals, fills_with_number)) return false;
  return std::ranges::all_of(totals, [&](const LabelCount& one) { return one.label < bound || is_truth(one.label); });
}

// Whether it is a JPEG or may have been one.
bool is_noisy(const Census& mask) {
  const int64_t thin = std::ranges::count_if(mask.counts, &LabelCount::is_thin);
  return mask.traits.is_lossy || (thin > kMostThinLabels && 2 * thin > std::ssize(mask.counts));
}

// Whether it is noisy, or was resized with interpolation.
bool is_blurred(const Census& mask, bool has_numbers) {
  if (is_noisy(mask)) return true;
  const auto is_ramp = [](const LabelCount& one) { return one.is_thin() && 2 * one.ramps >= one.runs; };
  return !has_numbers && std::ranges::count_if(mask.counts, is_ramp) >= 2;
}

class Judge {
 public:
  explicit Judge(std::span<const Census> masks)
      : masks_(masks),
        totals_(totals_of(masks)),
        has_numbers_(are_numbers(totals_)),
        has_noise_(std::ranges::any_of(masks, is_noisy)) {
    for (const Census& mask : masks) {
      const bool blurred = is_blurred(mask, has_numbers_);
      for (const LabelCount& count : mask.counts) {
        ++spread_[count.label].masks;
        if (blurred) spread_[count.label].blurred_pixels += count.pixels;
      }
    }
    const auto size = [&](const LabelCount& one) { return std::pair(has_noise_ ? 0 : one.inner, one.pixels); };
    std::ranges::stable_sort(totals_, std::greater(), size);
    for (const LabelCount& one : totals_) {
      if (one.is_thin() && !has_noise_) continue;
      ++solid_labels_;
      if (one.label != kTransparentLabel) range_ = std::max(range_, label_distance(one.label, totals_.front().label));
    }
  }

  // Each label is judged beside the classes that fill more.
  std::vector<Label> classes() {
    for (const LabelCount& one : totals_) {
      if (classes_.size() > kMaxVoxelClasses) break;
      if (classes_.empty() || !is_stray(one)) classes_.push_back(one.label);
    }
    if (classes_.size() == 1 && totals_.size() > 1) {
      const auto distance = [&](const LabelCount& one) { return label_distance(one.label, classes_.front()); };
      classes_.push_back(std::ranges::max_element(totals_, {}, distance)->label);
    }
    std::ranges::sort(classes_);
    return classes_;
  }

 private:
  struct Spread {
    int64_t masks = 0;
    int64_t blurred_pixels = 0;
  };

  bool never_meet(Label one, Label other) const {
    return std::ranges::none_of(masks_, [&](const Census& mask) { return has(mask, one) && has(mask, other); });
  }

  // JPEG's noise mostly stays within a twelfth of the step that causes it.
  int32_t noise() const { return range_ / 12; }

  // Whether a fair share of the foreground lies close to this label, and much less a little further off.
  bool is_peak(const LabelCount& one) const {
    if (&one - totals_.data() >= kMostPeaksToTry) return false;
    int64_t close = 0;
    int64_t around = 0;
    int64_t foreground = 0;
    for (const LabelCount& other : totals_) {
      const int32_t distance = label_distance(one.label, other.label);
      if (distance <= 2 * noise()) (distance <= noise() ? close : around) += other.pixels;
      if (label_distance(other.label, totals_.front().label) > noise()) foreground += other.pixels;
    }
    return close > 2 * around && 20 * close > foreground;
  }

  bool is_stray(const LabelCount& one) const {
    const Spread& spread = spread_.at(one.label);
    const Label likeliest = classes_[likeliest_class(one, classes_)];
    int32_t distance = INT32_MAX;
    for (const Label other : classes_) distance = std::min(distance, label_distance(one.label, other));
    const bool is_near = distance <= noise();
    if (2 * spread.blurred_pixels > one.pixels) {
      // JPEG smears colours over two pixels.
      const bool is_area = has_noise_ && is_colour_label(one.label) ? 2 * one.inner > one.pixels : !one.is_thin();
      return is_near || !(is_area || (has_noise_ && distance > 3 * noise() && noise() > 0 && is_peak(one)));
    }
    if (totals_.size() == 3 && is_truth(one.label) && is_truth(likeliest)) return never_meet(one.label, likeliest);
    const bool is_rare = spread.masks <= std::max<int64_t>(1, std::ssize(masks_) / 10);
    const bool is_speck = is_rare && one.is_thin() && one.pixels < kSpeckPixels * spread.masks;
    if (has_numbers_) return is_speck && distance > kAlike;
    if (is_speck || (is_near && spread.blurred_pixels > 0)) return true;
    if (distance > kAlike || range_ < kLeastOfShades) return false;
    if (one.pixels < kBlotPixels * spread.masks && is_rare) return true;
    return solid_labels_ <= kMostShadesWithTwins && never_meet(one.label, likeliest);
  }

  const std::span<const Census> masks_;
  std::vector<LabelCount> totals_;
  const bool has_numbers_;
  // JPEG may leave a small object no area of one value.
  const bool has_noise_;
  std::map<Label, Spread> spread_;
  int64_t solid_labels_ = 0;
  // How far those lie from the commonest.
  int32_t range_ = 0;
  std::vector<Label> classes_;
};

}  // namespace

std::vector<LabelCount> totals_of(std::span<const Census> masks) {
  std::map<Label, LabelCount> by_label;
  for (const Census& mask : masks) {
    for (const LabelCount& count : mask.counts) {
      LabelCount& total = by_label.try_emplace(count.label, LabelCount{count.label}).first->second;
      total.pixels += count.pixels;
      total.inner += count.inner;
      total.runs += count.runs;
      total.ramps += count.ramps;
    }
  }
  std::vector<LabelCount> totals;
  totals.reserve(by_label.size());
  for (const auto& [label, total] : by_label) totals.push_back(total);
  return totals;
}

std::vector<Label> likely_classes(std::span<const Census> masks) { return Judge(masks).classes(); }

bool is_stray_beside(const LabelCount& total, std::span<const Label> classes) {
  const auto is_shade = [](Label label) { return label >= kLeastOfShades; };
  if (std::ranges::none_of(classes, is_shade)) return classes.size() == 2 && is_truth(total.label) && !total.is_thin();
  return total.is_thin() || label_distance(total.label, classes[likeliest_class(total, classes)]) <= kAlike;
}

size_t likeliest_class(const LabelCount& stray, std::span<const Label> classes) {
  // Where some masks have 0 and 1 and others 0 and 255, the 1 is no background.
  const auto truth = std::ranges::find_if(classes, is_truth);
  if (classes.size() == 2 && truth != classes.end() && is_truth(stray.label) && 2 * stray.inner > stray.pixels) {
    return truth - classes.begin();
  }
  const auto distance = [&](Label one) { return label_distance(one, stray.label); };
  return std::ranges::min_element(classes, {}, distance) - classes.begin();
}

}  // namespace traind
