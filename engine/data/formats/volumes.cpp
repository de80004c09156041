#include "engine/data/format.h"
#include "engine/data/volumes/cases.h"
#include "engine/data/volumes/volume_set.h"

namespace traind {
namespace {

std::shared_ptr<const Dataset> scan(const ScanRequest& request) {
  return open_volumes(request.source, request.path,
                      {.preprocessing = request.preprocessing,
                       .cache = request.cache / "volumes",
                       .threads = request.threads,
                       .label_values = request.label_values,
                       .classes = request.outputs,
                       .class_names = request.classes,
                       .for_each_earlier_name = request.for_each_earlier_name});
}

}  // namespace

const FormatDef& volumes_format() {
  static const FormatDef format{
      .name = "volumes",
      .layout = "a folder of volumes and their masks, as the Decathlon, nnU-Net, KiTS19 or MLPerf lay them out",
      .preparation = Preparation::kResample,
      .targets = {fields::kMask},
      .spatial_axes = 3,
      .keys = {"label_values"},
      .validation_fraction = 0.1,
      .recognises = holds_cases,
      .scan = scan,
  };
  return format;
}

}  // namespace traind
