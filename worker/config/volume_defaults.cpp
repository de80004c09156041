#include "worker/config/volume_defaults.h"

#include <algorithm>

#include "engine/data/format.h"
#include "engine/data/volumes/orientation.h"

namespace traind {
namespace {

bool all_are(const google::protobuf::RepeatedField<double>& values, double one) {
  return std::ranges::count(values, one) == values.size();
}

// Whether no channel takes `clip`, `mean` or `std`.
bool is_all_by_case(const v1::DataSpec& data) {
  return !data.normalization().empty() && std::ranges::count(data.normalization(), "case") == data.normalization_size();
}

void check_lists(v1::DataSpec& data, const std::string& prefix, bool is_2d) {
  if (data.clip_size() % 2 != 0 || (data.clip_size() == 2 && data.clip(0) >= data.clip(1))) {
    refuse("{}clip must be two numbers, the least and the most, such as [-79, 304], or two for each channel", prefix);
  }
  if (data.spacing_size() == 1) data.mutable_spacing()->Resize(is_2d ? 2 : 3, double{data.spacing(0)});
  if (!data.spacing().empty() && data.spacing_size() != (is_2d ? 2 : 3)) {
    refuse("{}spacing must be {} numbers, or one for all axes, in {}", prefix, is_2d ? "two" : "three",
           is_2d ? "pixels" : "millimetres");
  }
}

// For a DataSpec or a checkpoint's Preprocessing.
template <typename Keys>
Preprocessing preprocessing_from(const Keys& keys) {
  Preprocessing preprocessing{.orientation = keys.orientation()};
  if (const auto& spacing = keys.spacing(); spacing.size() == 3) {
    preprocessing.spacing = {spacing[0], spacing[1], spacing[2]};
  } else if (spacing.size() == 2) {
    preprocessing.spacing = {spacing[0], 1, spacing[1]};
  }
  for (int at = 0; at + 1 < keys.clip_size(); at += 2) preprocessing.clip.push_back({keys.clip(at), keys.clip(at + 1)});
  for (const std::string& name : keys.normalization()) {
    preprocessing.normalization.push_back(name == "case" ? Normalization::kCase : Normalization::kFixed);
  }
  if (!keys.mean().empty() && !keys.std().empty()) {
    preprocessing.mean.assign(keys.mean().begin(), keys.mean().end());
    preprocessing.deviation.assign(keys.std().begin(), keys.std().end());
  }
  return preprocessing;
}

}  // namespace

void resolve_volume_keys(v1::DataSpec& data, const std::string& prefix, bool is_2d, Warnings& warnings) {
  if (prefix != "data.") drop_field(data, prefix, "orientation", false, "every phase has the job's", warnings);
  if (data.has_orientation() && data.orientation() != kAsStored && !is_orientation(data.orientation())) {
    refuse(R"({}orientation cannot be {:?}; give one letter each of R or L, A or P, and S or I, as in "RAS", or {:?})",
           prefix, data.orientation(), kAsStored);
  }
  check_lists(data, prefix, is_2d);
  if (!is_all_by_case(data)) return;
  for (const char* key : {"clip", "mean", "std"}) {
    drop_field(data, prefix, key, true, prefix + R"(normalization is "case" for every channel)", warnings);
  }
}

void drop_volume_preprocessing(v1::DataSpec& data, Warnings& warnings) {
  constexpr std::string_view kWhy = "volumes in .npy files are used as they are";
  if (data.orientation() != kAsStored) drop_field(data, "data.", "orientation", false, kWhy, warnings);
  drop_field(data, "data.", "spacing", false, kWhy, warnings);
  drop_field(data, "data.", "clip", false, kWhy, warnings);
  drop_field(data, "data.", "normalization", false, kWhy, warnings);
  drop_field(data, "data.", "mean", all_are(data.mean(), 0), kWhy, warnings);
  drop_field(data, "data.", "std", all_are(data.std(), 1), kWhy, warnings);
}

void check_standardisation(const v1::DataSpec& data) {
  if (!find_format(data.format()).resamples() || data.mean().empty() == data.std().empty()) return;
  refuse("data.{} is missing: volumes take both mean and std, or neither, and then each case is standardised by itself",
         data.mean().empty() ? "mean" : "std");
}

void check_same_kind(const VolumeSet& set, bool trains_on_scans) {
  if (set.is_preprocessed() == trains_on_scans) return;
  refuse("it holds {0}, and the job trains on {1}, which are prepared otherwise; give a set of {1}",
         trains_on_scans ? "arrays" : "scans", trains_on_scans ? "scans" : "arrays");
}

v1::DataSpec inherited_volume_keys(const internal::Preprocessing& trained, const v1::DataSpec& given) {
  v1::DataSpec data;
  if (is_orientation(trained.orientation())) data.set_orientation(trained.orientation());
  *data.mutable_spacing() = trained.spacing();
  *data.mutable_normalization() = trained.normalization();
  // Nothing is inherited that would leave a key without effect.
  if (is_all_by_case(data) && !(given.clip().empty() && given.mean().empty())) {
    data.clear_normalization();
  } else if (!is_all_by_case(given)) {
    *data.mutable_clip() = trained.clip();
    *data.mutable_mean() = trained.mean();
    *data.mutable_std() = trained.std();
  }
  check_lists(data, "the weights' ", data.spacing_size() == 2);
  return data;
}

Preprocessing volume_preprocessing(const v1::DataSpec& data) { return preprocessing_from(data); }
Preprocessing volume_preprocessing(const internal::Preprocessing& trained) { return preprocessing_from(trained); }

}  // namespace traind
