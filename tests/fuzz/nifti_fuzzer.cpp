#include <algorithm>
#include <vector>

#include "engine/data/volumes/nifti.h"
#include "tests/fuzz/fuzzer.h"

void traind::fuzz::parse(std::string_view input) {
  NiftiVolume volume(file_of("scan.nii", input));
  require([&] {
    const Geometry geometry = volume.geometry();
    const std::string orientation = orientation_of(geometry);
    turn_onto(geometry, geometry);
    return (orientation.empty() || is_orientation(orientation)) && std::ranges::min(geometry.spacing) > 0;
  });
  std::vector<float> values(voxels_in(volume.layout().extent) * volume.layout().channels);
  volume.read_next(values);
}
