// An input is a NIfTI, NRRD or MetaImage file. A detached header may name itself, "scan", for its voxels.

#include <algorithm>
#include <vector>

#include "engine/data/image.h"
#include "engine/data/roots.h"
#include "engine/data/volumes/volume_file.h"
#include "tests/fuzz/fuzzer.h"

void traind::fuzz::parse(std::string_view input) {
  const File file = file_of("scan", input);
  if (is_image(file)) refuse("images have a target of their own");
  const DataRoots roots({folder()});
  const std::unique_ptr<VolumeFile> volume = open_volume(file, 0, &roots);
  require([&] {
    const Geometry geometry = volume->geometry();
    const std::string orientation = orientation_of(geometry);
    turn_onto(geometry, geometry);
    return (orientation.empty() || is_orientation(orientation)) && std::ranges::min(geometry.spacing) > 0;
  });
  std::vector<float> values(voxels_in(volume->layout().extent) * volume->layout().channels);
  volume->read_next(values);
}

// Teem loses a few bytes on some headers that it refuses.
// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming): LeakSanitizer's name.
extern "C" const char* __lsan_default_suppressions() { return "leak:libteem\n"; }
