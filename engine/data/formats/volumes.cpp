#include "base/error.h"
#include "engine/data/format.h"
#include "engine/data/volumes/cases.h"
#include "engine/data/volumes/volume_file.h"
#include "engine/data/volumes/volume_set.h"

namespace traind {
namespace {

std::optional<Survey> survey(const Source& source, const std::filesystem::path& folder) {
  if (!holds_cases(source, folder)) return std::nullopt;
  const CaseListing listing = list_cases(source, folder);
  try {
    const Extent extent = open_volume(source.open(listing.cases.front().images.front()), 0, &source)->layout().extent;
    return Survey{.train = folder, .extents = {extent.begin(), extent.end()}};
  } catch (const Error&) {
    return Survey{folder};  // The scan skips a damaged case, or refuses it.
  }
}

std::shared_ptr<const Dataset> scan(const ScanRequest& request) {
  return open_volumes(request.source, request.path, volume_options(request));
}

}  // namespace

const FormatDef& volumes_format() {
  static const FormatDef format{
      .name = "volumes",
      .layout = "a folder of volumes and their masks, as the Decathlon, nnU-Net, KiTS19 or MLPerf lay them out",
      .preparation = Preparation::kResample,
      .targets = {fields::kMask},
      .spatial_axes = 3,
      .keys = {"label_values", "labels", "ignore_label"},
      .validation_fraction = 0.1,
      .recognises = holds_cases,
      .survey = survey,
      .scan = scan,
  };
  return format;
}

}  // namespace traind
