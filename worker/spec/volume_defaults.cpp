#include "worker/spec/volume_defaults.h"

#include <algorithm>

namespace traind {
namespace {

bool all_are(const google::protobuf::RepeatedField<double>& values, double one) {
  return std::ranges::count(values, one) == values.size();
}

void check_lists(v1::DataSpec& data, const std::string& prefix) {
  if (!data.clip().empty() && (data.clip_size() != 2 || data.clip(0) >= data.clip(1))) {
    refuse("{}clip must be two numbers, the least and the most, such as [-79, 304]", prefix);
  }
  if (data.spacing_size() == 1) data.mutable_spacing()->Resize(3, double{data.spacing(0)});
  if (!data.spacing().empty() && data.spacing_size() != 3) {
    refuse("{}spacing must be three numbers, or one for all axes, in millimetres", prefix);
  }
}

}  // namespace

void resolve_volume_keys(v1::DataSpec& data, const std::string& prefix, const std::string& format,
                         const Model& /*model*/, Warnings& warnings) {
  if (format != "volumes") {
    constexpr std::string_view kWhy = "it is for the format \"volumes\"";
    const bool harmless = format == "synthetic";
    drop_field(data, prefix, "spacing", harmless, kWhy, warnings);
    drop_field(data, prefix, "clip", harmless, kWhy, warnings);
    drop_field(data, prefix, "foreground_probability", harmless || data.foreground_probability() == 0, kWhy, warnings);
  }
  check_lists(data, prefix);
}

void drop_volume_preprocessing(v1::DataSpec& data, Warnings& warnings) {
  constexpr std::string_view kWhy = "volumes in .npy files are used as they are";
  drop_field(data, "data.", "spacing", false, kWhy, warnings);
  drop_field(data, "data.", "clip", false, kWhy, warnings);
  drop_field(data, "data.", "mean", all_are(data.mean(), 0), kWhy, warnings);
  drop_field(data, "data.", "std", all_are(data.std(), 1), kWhy, warnings);
}

void check_standardisation(const v1::DataSpec& data) {
  if (data.format() != "volumes" || data.mean().empty() == data.std().empty()) return;
  refuse("data.{} is missing: volumes take both mean and std, or neither, and then each case is standardised by itself",
         data.mean().empty() ? "mean" : "std");
}

v1::DataSpec inherited_volume_keys(const internal::Preprocessing& trained) {
  v1::DataSpec data;
  *data.mutable_spacing() = trained.spacing();
  *data.mutable_clip() = trained.clip();
  check_lists(data, "the weights' ");
  return data;
}

Preprocessing volume_preprocessing(const v1::DataSpec& data) {
  Preprocessing preprocessing{.mean = {data.mean().begin(), data.mean().end()},
                              .deviation = {data.std().begin(), data.std().end()}};
  if (const auto& spacing = data.spacing(); !spacing.empty())
    preprocessing.spacing = {spacing[0], spacing[1], spacing[2]};
  if (!data.clip().empty()) preprocessing.clip = {data.clip(0), data.clip(1)};
  return preprocessing;
}

}  // namespace traind
