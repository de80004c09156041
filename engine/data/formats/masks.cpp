#include "engine/data/format.h"
#include "engine/data/masks/pairs.h"
#include "engine/data/volumes/volume_set.h"

namespace traind {
namespace {

std::optional<Survey> survey(const Source& source, const std::filesystem::path& folder) {
  return holds_pairs(source, folder) ? std::optional(Survey{folder}) : std::nullopt;
}

std::shared_ptr<const Dataset> scan(const ScanRequest& request) {
  return open_masks(request.source, request.path, volume_options(request));
}

}  // namespace

const FormatDef& masks_format() {
  static const FormatDef format{
      .name = "masks",
      .layout = "a folder with images/ and masks/, or with nnU-Net's imagesTr/ and labelsTr/ of 2D images",
      .preparation = Preparation::kResample,
      .targets = {fields::kMask},
      .spatial_axes = 2,
      .keys = {"labels", "ignore_label"},
      .validation_fraction = 0.1,
      .recognises = holds_pairs,
      .survey = survey,
      .scan = scan,
  };
  return format;
}

}  // namespace traind
