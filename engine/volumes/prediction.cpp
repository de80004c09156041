#include <fcntl.h>

#include <algorithm>

#include "base/error.h"
#include "engine/volumes/inference.h"
#include "engine/volumes/preprocess.h"
#include "engine/volumes/resampler.h"
#include "engine/volumes/sliding_windows.h"

namespace traind {
namespace {

namespace fs = std::filesystem;

// A volume to predict for, and the grid on which the model sees it.
struct Input {
  Input(const File& source, const Preprocessing& preprocessing, const Windows& windows)
      : volume(open_volume(source)), nifti(dynamic_cast<NiftiVolume*>(volume.get())), grid(volume->layout()) {
    if (grid.channels != windows.channels) {
      refuse("{} has {} channels, and the model takes {}", volume->name(), grid.channels, windows.channels);
    }
    if (nifti != nullptr) grid.extent = resampled_extent(*nifti, preprocessing);
  }

  std::unique_ptr<VolumeFile> volume;
  // Null for an array.
  NiftiVolume* nifti;
  VolumeLayout grid;
};

PreparedImage prepare(const Input& input, const File& source, const Preprocessing& preprocessing,
                      const fs::path& scratch) {
  if (input.nifti == nullptr) return PreparedImage(duplicate(source));
  File file = File::open(scratch, O_RDWR | O_CREAT | O_TRUNC, 0600);
  fs::remove(scratch);
  write_image(*input.nifti, input.grid.extent, preprocessing, file);
  return {file, preprocessing};
}

}  // namespace

std::vector<int64_t> predict_mask(const File& source, const fs::path& mask, const Preprocessing& preprocessing,
                                  const Windows& windows, const PatchModel& model) {
  if (windows.classes > kMaxVoxelClasses) {
    refuse("the model has {} classes, and a mask holds {}", windows.classes, kMaxVoxelClasses);
  }
  const Input input(source, preprocessing, windows);
  const VolumeLayout& layout = input.volume->layout();
  const PreparedImage image = prepare(input, source, preprocessing, mask.string() + ".input");

  File file = File::open(mask, O_WRONLY | O_CREAT | O_TRUNC);
  if (input.nifti == nullptr) write_npy_header(file, "|u1", layout.extent, layout.reversed);
  MaskWriter writer(file, input.nifti != nullptr && input.nifti->compressed());
  if (input.nifti != nullptr) writer.write(std::as_bytes(std::span(input.nifti->mask_header())));

  // Probabilities are resampled, and not labels, so a border is not in steps of the coarser grid.
  Resampler resampler(input.grid.stored(), layout.stored(), windows.classes, Resampler::Method::kTrilinear);
  std::vector<uint8_t> labels(layout.plane_voxels());
  std::vector<int64_t> counts(windows.classes);
  const Resampler::PlaneSink write_plane = [&](std::span<float> probabilities) {
    for (size_t voxel = 0; voxel < labels.size(); ++voxel) {
      const std::span p = probabilities.subspan(voxel * windows.classes, windows.classes);
      labels[voxel] = std::ranges::max_element(p) - p.begin();
      ++counts[labels[voxel]];
    }
    writer.write(std::as_bytes(std::span(labels)));
  };
  SlidingWindows(windows, {&input.grid, 1}).run(image, input.grid, model, [&](std::span<float> plane) {
    resampler.push(plane, write_plane);
  });
  writer.finish();
  return counts;
}

int64_t mask_prediction_bytes(const File& source, const Preprocessing& preprocessing, const Windows& windows) {
  const Input input(source, preprocessing, windows);
  const VolumeLayout& layout = input.volume->layout();
  // Preprocessing is over by then, but the allocator may keep what it used.
  return preprocessing_bytes(layout.extent, input.grid.extent) + SlidingWindows::bytes(windows, {&input.grid, 1}) +
         Resampler::bytes(input.grid.stored(), layout.stored(), windows.classes) + layout.plane_voxels() +
         MaskWriter::kBytes;
}

}  // namespace traind
